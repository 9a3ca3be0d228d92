"""The gradient of cross entropy or KL divergence with respect to materialized logits, computed in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.ops.reference import loss
from octavo.ops.registry import register_kernel
from octavo.ops.triton.cross_entropy import MASKED_LOGIT

MAX_BLOCK_N = 8192


@triton.jit
def _load_logits(row_ptr: tl.tensor, cols: tl.tensor, N: tl.constexpr) -> tl.tensor:
    return tl.load(row_ptr + cols, mask=cols < N, other=MASKED_LOGIT).to(tl.float32)


@triton.jit
def _compute_log_sum_exp(row_ptr: tl.tensor, N: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    row_max = tl.full((), MASKED_LOGIT, tl.float32)
    row_sum = 0.0
    for n_offset in range(0, N, BLOCK_N):
        logits = _load_logits(row_ptr, n_offset + tl.arange(0, BLOCK_N), N)
        new_row_max = tl.maximum(row_max, tl.max(logits))
        row_sum = row_sum * tl.exp(row_max - new_row_max) + tl.sum(tl.exp(logits - new_row_max))
        row_max = new_row_max
    return row_max + tl.log(row_sum)


@triton.jit
def logit_gradients_kernel(
    logits_ptr: tl.tensor,
    target_ptr: tl.tensor,  # teacher logits if HAS_TEACHER, and token ids otherwise
    scale_ptr: tl.tensor,
    loss_ptr: tl.tensor,
    N: tl.constexpr,
    HAS_TEACHER: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """A program makes two passes over one row of N logits. The second pass reads from L2."""
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * N
    lse = _compute_log_sum_exp(logits_ptr, N, BLOCK_N)
    scale = tl.load(scale_ptr + row)
    if HAS_TEACHER:
        target_ptr += row * N
        teacher_lse = _compute_log_sum_exp(target_ptr, N, BLOCK_N)
    else:
        target_id = tl.load(target_ptr + row).to(tl.int32)
    loss_terms = tl.zeros((BLOCK_N,), tl.float32)
    for n_offset in range(0, N, BLOCK_N):
        cols = n_offset + tl.arange(0, BLOCK_N)
        log_probs = _load_logits(logits_ptr, cols, N) - lse
        if HAS_TEACHER:
            teacher_log_probs = _load_logits(target_ptr, cols, N) - teacher_lse
            target_probs = tl.exp(teacher_log_probs)
            loss_terms += target_probs * (teacher_log_probs - log_probs)
        else:
            target_probs = (cols == target_id).to(tl.float32)
            loss_terms -= target_probs * log_probs
        tl.store(logits_ptr + cols, (tl.exp(log_probs) - target_probs) * scale, mask=cols < N)
    tl.store(loss_ptr + row, tl.sum(loss_terms))


@register_kernel(loss.logit_gradients, "cuda")
def logit_gradients(logits: Tensor, target: Tensor, scale: Tensor) -> Tensor:
    """Launch `logit_gradients_kernel`. See `reference.loss.logit_gradients` for the arguments."""
    num_tokens, vocab_size = logits.shape
    losses = torch.empty_like(scale)
    logit_gradients_kernel[(num_tokens,)](
        logits_ptr=logits,
        target_ptr=target,
        scale_ptr=scale.contiguous(),
        loss_ptr=losses,
        N=vocab_size,
        HAS_TEACHER=target.ndim == 2,
        BLOCK_N=min(triton.next_power_of_2(vocab_size), MAX_BLOCK_N),
        num_warps=16,
    )
    return losses
