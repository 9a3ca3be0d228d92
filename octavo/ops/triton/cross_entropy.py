"""Per-token cross entropy and KL divergence, from a GEMM that stores only each logit tile's softmax statistics."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from octavo.ops.head import Head
from octavo.ops.reference import loss
from octavo.ops.registry import register_kernel
from octavo.ops.triton.device import get_device_properties
from octavo.ops.triton.gemm_epilogue import Epilogue, rescale_accumulator
from octavo.ops.triton.tiles import TMA_ALIGNMENT, accumulate_dot, get_accumulator_dtype, get_tile_offsets, load_tile
from octavo.ops.triton.utils import LOG2_E

MAX_LOGITS_PER_LAUNCH = 2**30  # bounds the memory of the per-tile statistics
MASKED_LOGIT = tl.constexpr(-1e30)
BLOCK_M = 128
BLOCK_K_BYTES = 128


class HeadOperands(NamedTuple):
    """A `Head` as a kernel argument."""

    hidden: Tensor | TensorDescriptor
    weight: Tensor | TensorDescriptor
    epilogue: Epilogue


@triton.jit
def _compute_logit_tile(
    head: tl.tuple,
    m_offset: tl.tensor,
    n_offset: tl.tensor,
    M: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_TMA: tl.constexpr,
) -> tl.tensor:
    """Return a float32 [BLOCK_M, BLOCK_N] tile of logits, with MASKED_LOGIT beyond the vocabulary."""
    offs_m = m_offset + tl.arange(0, BLOCK_M)
    offs_n = n_offset + tl.arange(0, BLOCK_N)
    acc = tl.zeros((BLOCK_M, BLOCK_N), ACC_DTYPE)
    for k_offset in range(0, K, BLOCK_K):
        hidden = load_tile(head.hidden, m_offset, k_offset, M, K, BLOCK_M, BLOCK_K, USE_TMA)
        weight = load_tile(head.weight, n_offset, k_offset, N, K, BLOCK_N, BLOCK_K, USE_TMA)
        acc = accumulate_dot(acc, hidden, weight)
    logits = rescale_accumulator(acc.to(tl.float32), offs_m, offs_n, head.epilogue, M, N)
    if N % BLOCK_N != 0:
        logits = tl.where((offs_n < N)[None, :], logits, MASKED_LOGIT)
    return logits


@triton.jit
def _compute_softmax_terms(logits: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return each row's log-sum-exp, its unnormalized probabilities, and their sum."""
    row_max = tl.max(logits, 1)
    p = tl.exp2(logits * LOG2_E - (row_max * LOG2_E)[:, None])
    row_sum = tl.sum(p, 1)
    return row_max + tl.log(row_sum), p, row_sum


@triton.jit(do_not_specialize=["M"])
def logit_statistics_kernel(
    head: tl.tuple,
    teacher: tl.tuple,  # None for cross entropy
    statistics_ptr: tl.tensor,
    M: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    TEACHER_K: tl.constexpr,
    TEACHER_ACC_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_TMA: tl.constexpr,
) -> None:
    """Write the statistics that `_compute_logit_statistics` describes."""
    num_pid_m = tl.cdiv(M, BLOCK_M)
    NUM_PID_N: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    HAS_TEACHER: tl.constexpr = TEACHER_K is not None
    FLATTEN: tl.constexpr = USE_TMA and not HAS_TEACHER
    for tile_id in tl.range(tl.program_id(0), num_pid_m * NUM_PID_N, tl.num_programs(0), flatten=FLATTEN):
        m_offset, n_offset = get_tile_offsets(tile_id, num_pid_m, NUM_PID_N, BLOCK_M, BLOCK_N)
        offs_m = m_offset + tl.arange(0, BLOCK_M)
        logits = _compute_logit_tile(head, m_offset, n_offset, M, N, K, ACC_DTYPE, BLOCK_M, BLOCK_N, BLOCK_K, USE_TMA)
        out_ptrs = statistics_ptr + n_offset // BLOCK_N * M + offs_m
        if HAS_TEACHER:
            teacher_logits = _compute_logit_tile(
                teacher, m_offset, n_offset, M, N, TEACHER_K, TEACHER_ACC_DTYPE, BLOCK_M, BLOCK_N, BLOCK_K, USE_TMA
            )
            teacher_lse, teacher_p, teacher_sum = _compute_softmax_terms(teacher_logits)
            tl.store(out_ptrs + NUM_PID_N * M, teacher_lse, mask=offs_m < M)
            mean_difference = tl.sum(teacher_p * (teacher_logits - logits), 1) / teacher_sum
            tl.store(out_ptrs + 2 * NUM_PID_N * M, mean_difference, mask=offs_m < M)
        tl.store(out_ptrs, _compute_softmax_terms(logits)[0], mask=offs_m < M)


@triton.jit
def target_logit_kernel(
    head: tl.tuple, target_ptr: tl.tensor, out_ptr: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr
) -> None:
    """Recompute one row's target logit. Gathering it from the tiles would slow that kernel by 10 %."""
    row = tl.program_id(0).to(tl.int64)
    offs_k = tl.arange(0, BLOCK_K)
    target = tl.load(target_ptr + row)
    hidden = tl.load(head.hidden + row * K + offs_k, mask=offs_k < K, other=0.0).to(tl.float32)
    weight = tl.load(head.weight + target * K + offs_k, mask=offs_k < K, other=0.0).to(tl.float32)
    logit = tl.sum(hidden * weight)
    if head.epilogue.column_scale is not None:
        logit *= tl.load(head.epilogue.column_scale + target)
    if head.epilogue.row_scale is not None:
        logit *= tl.load(head.epilogue.row_scale + row)
    if head.epilogue.bias is not None:
        logit += tl.load(head.epilogue.bias + target)
    tl.store(out_ptr + row, logit)


def _create_operands(head: Head) -> HeadOperands:
    head = Head._make(None if tensor is None else tensor.contiguous() for tensor in head)
    epilogue = Epilogue(row_scale=head.row_scale, column_scale=head.column_scale, bias=head.bias)
    return HeadOperands(head.hidden, head.weight, epilogue)


def _compute_logit_statistics(head: Head, teacher: Head | None) -> Tensor:
    """Return float32 [num_statistics, num_vocab_tiles, num_tokens].

    Statistic 0 is each tile's log-sum-exp. With a teacher, 1 is the teacher's, and 2 is the mean of
    (teacher logit - logit) under the teacher's softmax within the tile.
    """
    heads = [head] if teacher is None else [head, teacher]
    num_tokens = head.hidden.shape[0]
    properties = get_device_properties(head.hidden.device)
    use_tma = properties.is_hopper_class and all(operand.hidden.shape[1] % TMA_ALIGNMENT == 0 for operand in heads)
    use_wide_tiles = use_tma and teacher is None
    block_n = 256 if use_wide_tiles else 128
    block_k = BLOCK_K_BYTES // max(operand.hidden.itemsize for operand in heads)

    def create_tiled_operands(source: Head) -> HeadOperands:
        operands = _create_operands(source)
        if not use_tma:
            return operands
        return operands._replace(
            hidden=TensorDescriptor.from_tensor(operands.hidden, [BLOCK_M, block_k]),
            weight=TensorDescriptor.from_tensor(operands.weight, [block_n, block_k]),
        )

    num_vocab_tiles = triton.cdiv(head.vocab_size, block_n)
    statistics = head.hidden.new_empty(1 if teacher is None else 3, num_vocab_tiles, num_tokens, dtype=torch.float32)
    num_programs = min(triton.cdiv(num_tokens, BLOCK_M) * num_vocab_tiles, properties.num_sms)
    logit_statistics_kernel[(num_programs,)](
        head=create_tiled_operands(head),
        teacher=None if teacher is None else create_tiled_operands(teacher),
        statistics_ptr=statistics,
        M=num_tokens,
        N=head.vocab_size,
        K=head.hidden.shape[1],
        ACC_DTYPE=get_accumulator_dtype(head.hidden),
        TEACHER_K=None if teacher is None else teacher.hidden.shape[1],
        TEACHER_ACC_DTYPE=None if teacher is None else get_accumulator_dtype(teacher.hidden),
        BLOCK_M=BLOCK_M,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        USE_TMA=use_tma,
        num_warps=8,
        num_stages=4 if use_wide_tiles else 3,
    )
    return statistics


def _compute_cross_entropy(head: Head, target: Tensor) -> Tensor:
    lse = _compute_logit_statistics(head, teacher=None)[0].logsumexp(0)
    num_tokens, hidden_size = head.hidden.shape
    target_logits = torch.empty_like(lse)
    target_logit_kernel[(num_tokens,)](
        head=_create_operands(head),
        target_ptr=target.contiguous(),
        out_ptr=target_logits,
        K=hidden_size,
        BLOCK_K=triton.next_power_of_2(hidden_size),
    )
    return lse - target_logits


def _compute_kl_divergence(head: Head, teacher: Head) -> Tensor:
    tile_lse, teacher_tile_lse, tile_mean_difference = _compute_logit_statistics(head, teacher)
    mean_difference = (teacher_tile_lse.softmax(0) * tile_mean_difference).sum(0)
    return tile_lse.logsumexp(0) - teacher_tile_lse.logsumexp(0) + mean_difference


def _is_supported_head(head: Head) -> bool:
    has_block_scales = head.column_scale is not None and head.column_scale.ndim == 2
    return head.weight is not None and head.hidden.itemsize <= 2 and not has_block_scales


def _can_implement(head: Head, target: Tensor | Head) -> bool:
    return _is_supported_head(head) and (not isinstance(target, Head) or _is_supported_head(target))


@register_kernel(loss.compute_token_losses, "cuda", can_implement=_can_implement)
def compute_token_losses(head: Head, target: Tensor | Head) -> Tensor:
    """See `reference.loss.compute_token_losses` for the arguments."""
    num_tokens = head.hidden.shape[0]
    losses = head.hidden.new_empty(num_tokens, dtype=torch.float32)
    tokens_per_launch = MAX_LOGITS_PER_LAUNCH // head.vocab_size
    for start in range(0, num_tokens, tokens_per_launch):
        rows = slice(start, start + tokens_per_launch)
        if isinstance(target, Head):
            losses[rows] = _compute_kl_divergence(head.select_rows(rows), target.select_rows(rows))
        else:
            losses[rows] = _compute_cross_entropy(head.select_rows(rows), target[rows])
    return losses
