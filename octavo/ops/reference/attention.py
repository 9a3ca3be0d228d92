"""Attention on float or 8-bit operands. `attend_heads` is the arithmetic; the other functions adapt layouts to it.

The key's static scales are folded into the query before it is quantized, so the key has only per-token scales here.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.ops.element_types import cast_output_
from octavo.ops.reference.masks import build_causal_mask
from octavo.ops.reference.quantize import apply_scale
from octavo.ops.registry import define_kernel_operator
from octavo.ops.step import iter_spans

UINT8_MAX = 255


def _round_probabilities(probs: Tensor, probabilities: str) -> Tensor:
    """Simulate storing `probs` as "int8" (unsigned, with scale 1 / 255) or in the named float dtype."""
    if probabilities == "int8":
        return (probs * UINT8_MAX).round() / UINT8_MAX
    return probs.to(getattr(torch, probabilities)).to(probs.dtype)


def attend_heads(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool,
    probabilities: str,
    window: int = 0,
    mask: Tensor | None = None,
) -> Tensor:
    """Compute grouped-query attention on [batch_size, num_heads, length, head_size] operands, in the dtype of `key`.

    If `causal`, the queries are the last positions of the keys, and a nonzero `window` limits each to that many keys.
    Otherwise `mask` optionally selects each query's keys.
    """
    _, num_heads, query_len, head_size = query.shape
    _, num_kv_heads, kv_len, _ = key.shape
    query = query.to(key.dtype)
    # SDPA's `is_causal` is faster than a mask, but it aligns the queries with the first keys.
    exceeds_window = 0 < window < kv_len
    use_sdpa_causal = causal and query_len == kv_len and probabilities == "float" and not exceeds_window
    if causal and (query_len > 1 or exceeds_window) and not use_sdpa_causal:
        mask = build_causal_mask(torch.arange(kv_len - query_len, kv_len, device=query.device), kv_len, window)
    if probabilities == "float":
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal=use_sdpa_causal, enable_gqa=True)

    key = key.repeat_interleave(num_heads // num_kv_heads, dim=1)
    value = value.repeat_interleave(num_heads // num_kv_heads, dim=1)
    scores = query @ key.mT * head_size**-0.5
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    return _round_probabilities(scores.softmax(-1), probabilities).to(value.dtype) @ value


def view_as_heads(x: Tensor, head_size: int) -> Tensor:
    """View [num_tokens, num_heads * head_size] as [1, num_heads, num_tokens, head_size]."""
    return x.unflatten(1, (-1, head_size)).transpose(0, 1)[None]


def scale_attention_output_(
    output: Tensor, value_scale: Tensor | None, dtype: torch.dtype, zero_point: int | Tensor = 0
) -> Tensor:
    """Multiply the float32 `output` by `value_scale` in place, and convert it to the float or 8-bit `dtype`."""
    if value_scale is not None:
        output.mul_(value_scale)
    return cast_output_(output, dtype, zero_point)


def fake_attention(query: Tensor, dtype: torch.dtype | None, **_: Any) -> Tensor:
    return query.new_empty(query.shape, dtype=dtype)


@define_kernel_operator(fake=fake_attention)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Tensor,
    head_size: int,
    causal: bool,
    query_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    dtype: torch.dtype | None = None,
    zero_point: int = 0,
    window: int = 0,
    key_token_scale: Tensor | None = None,
    value_token_scale: Tensor | None = None,
    *,
    probabilities: str = "float",
) -> Tensor:
    """Compute attention over packed sequences, without a KV cache, in float32.

    Args:
        query: [num_tokens, num_heads * head_size], float or 8-bit.
        key, value: [num_tokens, num_kv_heads * head_size], in the dtype of `query`.
        spans: `Batch.spans`, int32 [num_spans, 4].
        head_size: The number of channels per head.
        causal: Each query attends only to keys up to its own position.
        query_scale: Float32 [num_tokens or 1, num_heads], for an 8-bit query.
        value_scale: Float32 [num_heads * head_size], which multiplies the output. It includes the reciprocal of an
            8-bit output's scale.
        dtype: The output dtype, float or 8-bit; by default that of `query`.
        zero_point: Added to an INT8 output.
        window: With `causal`, each query attends only to its last `window` keys, its own included. 0 is no limit.
        key_token_scale, value_token_scale: Float32 [num_tokens, num_kv_heads] dynamic scales of 8-bit operands.
        probabilities: "float", or the type to which the softmax output is rounded: "int8" or a float dtype's name.

    Returns:
        A tensor shaped like `query`.
    """
    output = torch.zeros(query.shape, device=query.device)
    output_heads = view_as_heads(output, head_size)
    query_heads = view_as_heads(apply_scale(query, query_scale), head_size)
    key_heads = view_as_heads(apply_scale(key, key_token_scale), head_size)
    value_heads = view_as_heads(apply_scale(value, value_token_scale), head_size)
    for query_start, query_len, kv_len, kv_start in iter_spans(spans):
        query_rows = slice(query_start, query_start + query_len)
        kv_rows = slice(kv_start, kv_start + kv_len)
        output_heads[:, :, query_rows] = attend_heads(
            query_heads[:, :, query_rows],
            key_heads[:, :, kv_rows],
            value_heads[:, :, kv_rows],
            causal=causal,
            window=window,
            probabilities=probabilities,
        )
    return scale_attention_output_(output, value_scale, dtype or query.dtype, zero_point)


def attend_with_mask(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: Tensor,
    query_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    dtype: torch.dtype | None = None,
    probabilities: str = "float",
    key_token_scale: Tensor | None = None,
    value_token_scale: Tensor | None = None,
) -> Tensor:
    """Compute attention with static shapes, for export. The result is float and shaped like `query`.

    Args:
        query: [batch_size * query_len, num_heads * head_size].
        keys, values: [batch_size, num_kv_heads, kv_len, head_size].
        attention_mask: Bool [batch_size, query_len, kv_len].
        query_scale, value_scale, dtype, probabilities: As in `attention`.
        key_token_scale, value_token_scale: Float32 [batch_size, num_kv_heads, kv_len, 1].
    """
    batch_size, query_len, _ = attention_mask.shape
    query_heads = apply_scale(query, query_scale).view(batch_size, query_len, -1, keys.shape[-1]).transpose(1, 2)
    output = attend_heads(
        query_heads,
        keys.float() if key_token_scale is None else keys.float() * key_token_scale,
        values.float() if value_token_scale is None else values.float() * value_token_scale,
        causal=False,
        probabilities=probabilities,
        mask=attention_mask[:, None],
    )
    output = output.transpose(1, 2).reshape(query.shape)
    if value_scale is not None:
        output = output * value_scale
    return output.to(dtype or query.dtype)


def attend_fixed_length_batch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seq_len: int,
    head_size: int,
    probabilities: str = "float",
    window: int = 0,
) -> Tensor:
    """Compute differentiable causal attention over packed sequences of `seq_len` tokens each, in one batched call.

    The operands are float and laid out as in `attention`. `window` is its sliding window, which is independent of
    `seq_len`. The result is shaped like `query`.
    """

    def view_as_batch(x: Tensor) -> Tensor:
        return x.unflatten(0, (-1, seq_len)).unflatten(2, (-1, head_size)).transpose(1, 2)

    output = attend_heads(
        view_as_batch(query),
        view_as_batch(key),
        view_as_batch(value),
        causal=True,
        probabilities=probabilities,
        window=window,
    )
    return output.transpose(1, 2).reshape(query.shape)
