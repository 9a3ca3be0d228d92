"""`ops.rope_store`: RoPE, quantization and the KV-cache write, in one pass over a token's query, key and value."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo import ops
from octavo.ops.dispatch import are_experimental_kernels_enabled
from octavo.ops.registry import register_kernel
from octavo.ops.triton.device import get_device_properties
from octavo.ops.triton.utils import compute_scale, quantize, wait_for_previous_kernel

QUERY_ELEMENTS_PER_PROGRAM = 512  # a program is one warp


@triton.jit
def _load_heads(
    x_ptr: tl.tensor,  # one token's [num_heads, HEAD_SIZE]
    multiplier_ptr: tl.tensor,  # like `x_ptr`, or None
    cos_sin_ptr: tl.tensor,  # [2, NUM_PAIRS]; None skips RoPE
    norm_weight_ptr: tl.tensor,  # [HEAD_SIZE]; None skips the RMSNorm
    eps: tl.tensor,
    heads: tl.tensor,  # [block of heads, 1]
    offs_d: tl.tensor,  # [1, padded head size]
    mask: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    NUM_PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """Load a block of heads as float32, and apply the per-head RMSNorm, RoPE and the per-channel multiplier."""
    x = tl.load(x_ptr + heads * HEAD_SIZE + offs_d, mask=mask, other=0.0).to(tl.float32)
    if norm_weight_ptr is not None:
        rstd = tl.rsqrt(tl.sum(x * x, 1) / HEAD_SIZE + eps)[:, None]
        x *= rstd * tl.load(norm_weight_ptr + offs_d, mask=offs_d < HEAD_SIZE, other=0.0)
    if cos_sin_ptr is not None:
        is_rotary = offs_d < 2 * NUM_PAIRS
        if INTERLEAVED:
            even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
            pair_index = offs_d // 2
            rotated_half = tl.reshape(tl.join(-odd, even), x.shape)
        else:
            pair_index = offs_d % NUM_PAIRS
            offs_partner = (offs_d + NUM_PAIRS) % (2 * NUM_PAIRS)
            partner = tl.load(x_ptr + heads * HEAD_SIZE + offs_partner, mask=mask, other=0.0).to(tl.float32)
            if norm_weight_ptr is not None:
                partner *= rstd * tl.load(norm_weight_ptr + offs_partner)
            rotated_half = tl.where(offs_d < NUM_PAIRS, -partner, partner)
        cos = tl.load(cos_sin_ptr + pair_index, mask=is_rotary, other=1.0)
        sin = tl.load(cos_sin_ptr + NUM_PAIRS + pair_index, mask=is_rotary, other=0.0)
        x = x * cos + rotated_half * sin
    if multiplier_ptr is not None:
        x *= tl.load(multiplier_ptr + heads * HEAD_SIZE + offs_d, mask=mask, other=0.0)
    return x


@triton.jit
def _apply_hadamard(x: tl.tensor, LOG2_SIZE: tl.constexpr) -> tl.tensor:
    """Rotate each block of `2 ** LOG2_SIZE` channels with butterflies: `x` has too few rows for a dot."""
    index_in_pair = tl.arange(0, 2)[None, :, None]
    for level in tl.static_range(LOG2_SIZE):
        pairs = tl.reshape(x, (x.numel // 2 ** (level + 1), 2, 2**level))
        sum_and_difference = tl.sum(pairs, 1, keep_dims=True) - 2 * index_in_pair * pairs
        x = tl.reshape(sum_and_difference * 0.5**0.5, x.shape)
    return x


@triton.jit
def _apply_dynamic_scale(x: tl.tensor, scale_ptrs: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Store each head's absmax scale for `dtype`, and return `x` divided by it."""
    scale = compute_scale(tl.max(tl.abs(x), 1)[:, None], dtype)
    tl.store(scale_ptrs, scale, mask=mask)
    return x * (1 / scale)


@triton.jit
def rope_kv_cache_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    q_row_stride: tl.tensor,
    k_row_stride: tl.tensor,
    v_row_stride: tl.tensor,
    q_multiplier_ptr: tl.tensor,
    k_multiplier_ptr: tl.tensor,
    v_multiplier_ptr: tl.tensor,
    q_norm_weight_ptr: tl.tensor,
    k_norm_weight_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    slot_mapping_ptr: tl.tensor,
    k_cache_ptr: tl.tensor,  # [num_pages, NUM_KV_HEADS, page_size, HEAD_SIZE]
    v_cache_ptr: tl.tensor,
    k_scale_cache_ptr: tl.tensor,  # [num_pages, NUM_KV_HEADS, page_size]; None for static scales
    v_scale_cache_ptr: tl.tensor,
    q_out_ptr: tl.tensor,
    q_scale_ptr: tl.tensor,  # output; None for a static scale
    page_size: tl.tensor,
    eps: tl.tensor,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr,
    NUM_PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    LOG2_HADAMARD_SIZE: tl.constexpr,
) -> None:
    """Program (token, head block) processes BLOCK_HEADS query heads and BLOCK_KV_HEADS key and value heads."""
    wait_for_previous_kernel()
    token = tl.program_id(0).to(tl.int64)
    head_block = tl.program_id(1)
    dtype: tl.constexpr = q_out_ptr.dtype.element_ty
    cos_sin_ptr += token * 2 * NUM_PAIRS
    slot = tl.load(slot_mapping_ptr + token).to(tl.int64)
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    q_ptr += token * q_row_stride
    k_ptr += token * k_row_stride
    v_ptr += token * v_row_stride

    heads = head_block * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    q_mask = (heads < NUM_HEADS) & (offs_d < HEAD_SIZE)
    q = _load_heads(
        q_ptr,
        q_multiplier_ptr,
        cos_sin_ptr,
        q_norm_weight_ptr,
        eps,
        heads,
        offs_d,
        q_mask,
        HEAD_SIZE,
        NUM_PAIRS,
        INTERLEAVED,
    )
    q = _apply_hadamard(q, LOG2_HADAMARD_SIZE)
    if q_scale_ptr is not None:
        q = _apply_dynamic_scale(q, q_scale_ptr + token * NUM_HEADS + heads, heads < NUM_HEADS, dtype)
    tl.store(q_out_ptr + (token * NUM_HEADS + heads) * HEAD_SIZE + offs_d, quantize(q, 0, dtype), mask=q_mask)

    kv_heads = head_block * BLOCK_KV_HEADS + tl.arange(0, BLOCK_KV_HEADS)[:, None]
    kv_mask = (kv_heads < NUM_KV_HEADS) & (offs_d < HEAD_SIZE)
    k = _load_heads(
        k_ptr,
        k_multiplier_ptr,
        cos_sin_ptr,
        k_norm_weight_ptr,
        eps,
        kv_heads,
        offs_d,
        kv_mask,
        HEAD_SIZE,
        NUM_PAIRS,
        INTERLEAVED,
    )
    v = _load_heads(
        v_ptr, v_multiplier_ptr, None, None, eps, kv_heads, offs_d, kv_mask, HEAD_SIZE, NUM_PAIRS, INTERLEAVED
    )
    cache_rows = (slot // page_size * NUM_KV_HEADS + kv_heads) * page_size + slot % page_size
    k = _apply_hadamard(k, LOG2_HADAMARD_SIZE)
    if k_scale_cache_ptr is not None:
        k = _apply_dynamic_scale(k, k_scale_cache_ptr + cache_rows, kv_heads < NUM_KV_HEADS, dtype)
        v = _apply_dynamic_scale(v, v_scale_cache_ptr + cache_rows, kv_heads < NUM_KV_HEADS, dtype)
    cache_offsets = cache_rows * HEAD_SIZE + offs_d
    tl.store(k_cache_ptr + cache_offsets, quantize(k, 0, dtype), mask=kv_mask)
    tl.store(v_cache_ptr + cache_offsets, quantize(v, 0, dtype), mask=kv_mask)


def _can_implement(
    scale_cache: Tensor | None, query_norm_weight: Tensor | None, key_norm_weight: Tensor | None, **_: Any
) -> bool:
    is_experimental = scale_cache is not None or query_norm_weight is not None or key_norm_weight is not None
    return not is_experimental or are_experimental_kernels_enabled()


@register_kernel(ops.rope_store, "cuda", can_implement=_can_implement)
def rope_store(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cos_sin: Tensor,
    interleaved: bool,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    query_multiplier: Tensor | None,
    key_multiplier: Tensor | None,
    value_multiplier: Tensor | None,
    dynamic: bool,
    hadamard_size: int = 0,
    scale_cache: Tensor | None = None,
    query_norm_weight: Tensor | None = None,
    key_norm_weight: Tensor | None = None,
    eps: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Launch `rope_kv_cache_kernel`. See `ops.rope_store` for the arguments."""
    _, _, num_kv_heads, page_size, head_size = kv_cache.shape
    num_tokens, query_width = query.shape
    num_heads = query_width // head_size
    query_out = query.new_empty(query.shape, dtype=kv_cache.dtype)
    query_scale = query.new_empty(num_tokens if dynamic else 0, num_heads, dtype=torch.float32)
    num_head_blocks = triton.next_power_of_2(triton.cdiv(query_width, QUERY_ELEMENTS_PER_PROGRAM))
    rope_kv_cache_kernel[(num_tokens, num_head_blocks)](
        q_ptr=query,
        k_ptr=key,
        v_ptr=value,
        q_row_stride=query.stride(0),
        k_row_stride=key.stride(0),
        v_row_stride=value.stride(0),
        q_multiplier_ptr=query_multiplier,
        k_multiplier_ptr=key_multiplier,
        v_multiplier_ptr=value_multiplier,
        q_norm_weight_ptr=query_norm_weight,
        k_norm_weight_ptr=key_norm_weight,
        cos_sin_ptr=cos_sin,
        slot_mapping_ptr=slot_mapping,
        k_cache_ptr=kv_cache[0],
        v_cache_ptr=kv_cache[1],
        k_scale_cache_ptr=None if scale_cache is None else scale_cache[0],
        v_scale_cache_ptr=None if scale_cache is None else scale_cache[1],
        q_out_ptr=query_out,
        q_scale_ptr=query_scale if dynamic else None,
        page_size=page_size,
        eps=eps,
        NUM_HEADS=num_heads,
        NUM_KV_HEADS=num_kv_heads,
        BLOCK_HEADS=triton.next_power_of_2(triton.cdiv(num_heads, num_head_blocks)),
        BLOCK_KV_HEADS=triton.next_power_of_2(triton.cdiv(num_kv_heads, num_head_blocks)),
        HEAD_SIZE=head_size,
        BLOCK_D=triton.next_power_of_2(head_size),
        NUM_PAIRS=cos_sin.shape[2],
        INTERLEAVED=interleaved,
        LOG2_HADAMARD_SIZE=(hadamard_size or 1).bit_length() - 1,
        num_warps=1,
        launch_pdl=get_device_properties(query.device).is_hopper_class,
    )
    return query_out, query_scale
