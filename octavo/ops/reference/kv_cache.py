"""Writes to the paged KV cache."""

from typing import Any

import torch
from torch import Tensor

from octavo.ops.element_types import cast_output_
from octavo.ops.reference.layers import head_norm, rope
from octavo.ops.reference.quantize import dynamic_scale, quantize, transform
from octavo.ops.registry import define_composite_operator, define_kernel_operator


@define_composite_operator(mutates=("layer",))
def store(key: Tensor, value: Tensor, layer: Tensor, slots: Tensor) -> None:
    """Write each token's key and value to its slot of the KV cache.

    Args:
        key, value: [num_tokens, num_kv_heads * head_size], in the dtype of `layer`.
        layer: The KV cache, [2, num_pages, num_kv_heads, page_size, head_size].
            A scale cache is written in the same way, with a head_size of 1.
        slots: Int32 [num_tokens], page * page_size + offset.
    """
    _, _, num_kv_heads, page_size, head_size = layer.shape
    entries = torch.stack([key, value], dim=1).view(-1, 2, num_kv_heads, head_size)
    layer[:, slots // page_size, :, slots % page_size] = entries


def _quantize_heads(x: Tensor, head_size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return `x` quantized with an absmax scale for each token and head, and that [num_tokens, num_heads] scale."""
    scale = dynamic_scale(x, x.shape[1] // head_size, dtype)
    return quantize(x, scale, 0, dtype), scale


def _fake_rope_store(query: Tensor, layer: Tensor, dynamic: bool, **_: Any) -> tuple[Tensor, Tensor]:
    num_tokens, width = query.shape
    num_heads = width // layer.shape[-1]
    query_scale = query.new_empty(num_tokens if dynamic else 0, num_heads, dtype=torch.float32)
    return query.new_empty(num_tokens, width, dtype=layer.dtype), query_scale


@define_kernel_operator(fake=_fake_rope_store, mutates=("layer", "scale_cache"))
def rope_store(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    angles: Tensor,
    interleaved: bool,
    layer: Tensor,
    slots: Tensor,
    query_multiplier: Tensor | None,
    key_multiplier: Tensor | None,
    value_multiplier: Tensor | None,
    dynamic: bool,
    hadamard: int = 0,
    scale_cache: Tensor | None = None,
    query_norm_weight: Tensor | None = None,
    key_norm_weight: Tensor | None = None,
    eps: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Fuse an optional `head_norm`, `rope`, `transform`, quantization to the KV cache's dtype, and `store`.

    Args:
        query: Float [num_tokens, num_heads * head_size].
        key, value: Float [num_tokens, num_kv_heads * head_size].
        angles, interleaved: As in `rope`.
        layer, slots: As in `store`.
        query_multiplier, key_multiplier, value_multiplier: Float32 per-channel factors, applied after RoPE. They
            include the reciprocals of the static scales.
        dynamic: Quantize the query with an absmax scale for each token and head.
        hadamard: The block size of the query's and key's rotation, or 0 for none.
        scale_cache: As in `paged_attention`. If present, the key and value are quantized like a `dynamic` query, and
            their scales are stored in it.
        query_norm_weight, key_norm_weight, eps: As in `head_norm`, which precedes RoPE if the weight is present.

    Returns:
        The query in the dtype of `layer`, and its float32 [num_tokens, num_heads] scale, with no rows unless `dynamic`.
    """
    head_size = layer.shape[-1]

    def rotate(x: Tensor, norm_weight: Tensor | None, multiplier: Tensor | None) -> Tensor:
        x = x.float() if norm_weight is None else head_norm(x.float(), norm_weight, eps)
        return transform(rope(x, angles, head_size, interleaved), multiplier, hadamard)

    key = rotate(key, key_norm_weight, key_multiplier)
    value = transform(value, value_multiplier, 0)
    if scale_cache is None:
        store(cast_output_(key, layer.dtype), cast_output_(value, layer.dtype), layer, slots)
    else:
        key, key_scale = _quantize_heads(key, head_size, layer.dtype)
        value, value_scale = _quantize_heads(value, head_size, layer.dtype)
        store(key, value, layer, slots)
        store(key_scale, value_scale, scale_cache, slots)

    query = rotate(query, query_norm_weight, query_multiplier)
    if dynamic:
        return _quantize_heads(query, head_size, layer.dtype)
    return cast_output_(query, layer.dtype), query.new_empty(0, query.shape[1] // head_size)
