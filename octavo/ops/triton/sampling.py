"""Top-k and top-p sampling without a sort: each threshold is found by a radix search over the logits' bit patterns."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.ops.dispatch import are_experimental_kernels_enabled
from octavo.ops.reference import sampling
from octavo.ops.registry import register_kernel
from octavo.ops.triton.utils import LOG2_E, NEG_INF

MAX_BLOCK_N = 8192
SIGN_BIT = tl.constexpr(2**31)
ALL_BITS = tl.constexpr(2**32 - 1)
NEG_INF_SORT_KEY = tl.constexpr(2**23 - 1)


@triton.jit
def _load_logits(row_ptr: tl.tensor, n_offset: tl.tensor, N: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    cols = n_offset + tl.arange(0, BLOCK_N)
    return tl.load(row_ptr + cols, mask=cols < N, other=NEG_INF).to(tl.float32)


@triton.jit
def _decode_sort_key(key: tl.tensor) -> tl.tensor:
    """Return the float32 whose rank among all float32 bit patterns is the int64 `key`."""
    bits = tl.where(key >= SIGN_BIT, key - SIGN_BIT, -key + ALL_BITS)
    return bits.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _find_threshold(
    row_ptr: tl.tensor,
    target: tl.tensor,
    row_max: tl.tensor,
    exp2_scale: tl.tensor,  # None counts tokens instead of summing their probabilities
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """Return the largest threshold for which the logits that reach it have a total probability of at least `target`."""
    NUM_BITS: tl.constexpr = 16 if row_ptr.dtype.element_ty == tl.bfloat16 else 32
    key = tl.zeros((), tl.int64)
    step = tl.full((), SIGN_BIT // 2, tl.int64)
    for _ in range(NUM_BITS // 2):  # each pass over the row decides two bits
        low_total = tl.zeros((BLOCK_N,), tl.float32)
        middle_total = tl.zeros((BLOCK_N,), tl.float32)
        high_total = tl.zeros((BLOCK_N,), tl.float32)
        for n_offset in range(0, N, BLOCK_N):
            logits = _load_logits(row_ptr, n_offset, N, BLOCK_N)
            probs = 1.0 if exp2_scale is None else tl.exp2((logits - row_max) * exp2_scale)
            # The keys below that of -inf decode to NaN, which this form of the comparison treats as -inf.
            low_total += tl.where(logits < _decode_sort_key(key + step), 0.0, probs)
            middle_total += tl.where(logits < _decode_sort_key(key + 2 * step), 0.0, probs)
            high_total += tl.where(logits < _decode_sort_key(key + 3 * step), 0.0, probs)
        digit = tl.where(tl.sum(low_total) >= target, 1, 0)
        digit = tl.where(tl.sum(middle_total) >= target, 2, digit)
        digit = tl.where(tl.sum(high_total) >= target, 3, digit)
        key += digit * step
        step //= 4
    # Clearing the bits that were not searched gives a logit's exact value.
    bits = _decode_sort_key(tl.maximum(key, NEG_INF_SORT_KEY)).to(tl.int32, bitcast=True)
    return (bits >> (32 - NUM_BITS) << (32 - NUM_BITS)).to(tl.float32, bitcast=True)


@triton.jit
def _load_kept_probs(
    row_ptr: tl.tensor,
    n_offset: tl.tensor,
    threshold: tl.tensor,
    row_max: tl.tensor,
    exp2_scale: tl.tensor,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """Return a block of unnormalized probabilities, with 0 for the logits below `threshold`."""
    logits = _load_logits(row_ptr, n_offset, N, BLOCK_N)
    return tl.where(logits < threshold, 0.0, tl.exp2((logits - row_max) * exp2_scale))


@triton.jit
def _invert_cdf(probs: tl.tensor, target: tl.tensor) -> tl.tensor:
    """Return the first index whose cumulative probability reaches `target`. It never has a probability of 0."""
    indices = tl.arange(0, probs.shape[0])
    last_nonzero = tl.max(tl.where(probs > 0, indices, 0))
    return tl.min(tl.where((tl.cumsum(probs, 0) >= target) & (probs > 0), indices, last_nonzero))


@triton.jit
def sample_tokens_kernel(
    logits_ptr: tl.tensor,
    temperature_ptr: tl.tensor,
    uniform_ptr: tl.tensor,
    top_k_ptr: tl.tensor,  # None, with `top_p_ptr`, if no row is truncated
    top_p_ptr: tl.tensor,
    out_ptr: tl.tensor,
    logits_row_stride: tl.tensor,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PADDED_NUM_BLOCKS: tl.constexpr,
) -> None:
    """A program samples one row of N logits. Its passes after the first read from L2."""
    row = tl.program_id(0)
    row_ptr = logits_ptr + row.to(tl.int64) * logits_row_stride
    offs_n = tl.arange(0, BLOCK_N)
    column_max = tl.full((BLOCK_N,), NEG_INF, tl.float32)
    column_argmax = offs_n
    for n_offset in range(0, N, BLOCK_N):
        logits = _load_logits(row_ptr, n_offset, N, BLOCK_N)
        column_argmax = tl.where(logits > column_max, n_offset + offs_n, column_argmax)
        column_max = tl.maximum(column_max, logits)
    row_max = tl.max(column_max)
    temperature = tl.load(temperature_ptr + row)
    if temperature == 0:
        tl.store(out_ptr + row, tl.min(tl.where(column_max == row_max, column_argmax, N - 1)))
        return

    exp2_scale = tl.full((), LOG2_E, tl.float32) / temperature
    threshold = tl.full((), NEG_INF, tl.float32)
    if top_k_ptr is not None:
        top_k = tl.load(top_k_ptr + row)
        top_p = tl.load(top_p_ptr + row)
        has_top_k = (top_k > 0) & (top_k < N)
        if has_top_k:
            threshold = _find_threshold(row_ptr, top_k, row_max, None, N, BLOCK_N)
        if top_p < 1:
            # Tokens that tie with the k-th are kept, but only k tokens count in top-p's normalization.
            above_probs = tl.zeros((BLOCK_N,), tl.float32)
            above_counts = tl.zeros((BLOCK_N,), tl.int32)
            for n_offset in range(0, N, BLOCK_N):
                logits = _load_logits(row_ptr, n_offset, N, BLOCK_N)
                above_probs += tl.where(logits > threshold, tl.exp2((logits - row_max) * exp2_scale), 0.0)
                above_counts += (logits > threshold).to(tl.int32)
            tie_count = tl.where(has_top_k, top_k - tl.sum(above_counts), 0)
            total = tl.sum(above_probs) + tie_count * tl.exp2((threshold - row_max) * exp2_scale)
            nucleus_threshold = _find_threshold(row_ptr, top_p * total, row_max, exp2_scale, N, BLOCK_N)
            threshold = tl.minimum(tl.maximum(threshold, nucleus_threshold), row_max)

    block_indices = tl.arange(0, PADDED_NUM_BLOCKS)
    block_probs = tl.zeros((PADDED_NUM_BLOCKS,), tl.float32)
    for n_offset in range(0, N, BLOCK_N):
        probs = _load_kept_probs(row_ptr, n_offset, threshold, row_max, exp2_scale, N, BLOCK_N)
        block_probs = tl.where(block_indices == n_offset // BLOCK_N, tl.sum(probs), block_probs)
    target = (1 - tl.load(uniform_ptr + row)) * tl.sum(block_probs)
    block_index = _invert_cdf(block_probs, target)
    target -= tl.sum(tl.where(block_indices < block_index, block_probs, 0.0))
    probs = _load_kept_probs(row_ptr, block_index * BLOCK_N, threshold, row_max, exp2_scale, N, BLOCK_N)
    tl.store(out_ptr + row, block_index * BLOCK_N + _invert_cdf(probs, target))


@register_kernel(sampling.sample_tokens, "cuda", can_implement=lambda **_: are_experimental_kernels_enabled())
def sample_tokens(
    logits: Tensor, temperature: Tensor, uniform: Tensor, top_k: Tensor | None, top_p: Tensor | None
) -> Tensor:
    """Launch `sample_tokens_kernel`. See `reference.sampling.sample_tokens` for the arguments."""
    num_rows, vocab_size = logits.shape
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    tokens = logits.new_empty(num_rows, dtype=torch.int32)
    block_n = min(triton.next_power_of_2(vocab_size), MAX_BLOCK_N)
    sample_tokens_kernel[(num_rows,)](
        logits_ptr=logits,
        temperature_ptr=temperature.contiguous(),
        uniform_ptr=uniform.contiguous(),
        top_k_ptr=None if top_k is None else top_k.contiguous(),
        top_p_ptr=None if top_p is None else top_p.contiguous(),
        out_ptr=tokens,
        logits_row_stride=logits.stride(0),
        N=vocab_size,
        BLOCK_N=block_n,
        PADDED_NUM_BLOCKS=triton.next_power_of_2(triton.cdiv(vocab_size, block_n)),
        num_warps=32,
    )
    return tokens
