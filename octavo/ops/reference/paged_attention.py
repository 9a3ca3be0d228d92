"""Attention over the paged KV cache."""

import torch
from torch import Tensor

from octavo.ops.reference.attention import attend_heads, fake_attention, scale_attention_output_, view_as_heads
from octavo.ops.reference.masks import build_beam_mask, build_causal_mask, limit_to_window
from octavo.ops.reference.quantize import apply_scale
from octavo.ops.registry import define_kernel_operator
from octavo.ops.step import iter_spans


def gather_pages(kv_cache: Tensor, page_ids: Tensor, kv_len: int) -> Tensor:
    """Copy the pages that hold a sequence's first `kv_len` tokens, as [2, num_kv_heads, pages, tokens, head_size]."""
    page_size = kv_cache.shape[3]
    num_pages = -(-kv_len // page_size)
    # With a preallocated cache, one page spans the whole context, so only its used prefix is copied.
    return kv_cache[:, :, :, :kv_len].index_select(1, page_ids[:num_pages]).transpose(1, 2)


@define_kernel_operator(fake=fake_attention)
def paged_attention(
    query: Tensor,
    layer: Tensor,
    spans: Tensor,
    decodes: Tensor,
    pages: Tensor,
    lineage: Tensor | None,
    beams: int,
    query_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    dtype: torch.dtype | None = None,
    zero_point: int = 0,
    window: int = 0,
    scale_cache: Tensor | None = None,
    *,
    probabilities: str = "float",
) -> Tensor:
    """Compute causal attention over a paged KV cache that already contains this step's keys and values.

    Args:
        query: [num_tokens, num_heads * head_size], in the dtype of `layer`.
        layer: The KV cache, [2, num_pages, num_kv_heads, page_size, head_size], float or 8-bit.
        spans: `Batch.spans`, int32 [num_prefills, 4].
        decodes: `Cache.decodes`, int32 [num_decodes, 4].
        pages: `Cache.pages`, the int32 page table.
        lineage: `Cache.lineage`, the int32 beam ancestry. A beam attends only to its ancestors' keys.
        beams: The beam width. If 1, `lineage` is unused.
        query_scale, value_scale, dtype, zero_point, window, probabilities: As in `attention`.
        scale_cache: The scale of each token and head of `layer`, float32 [2, num_pages, num_kv_heads, page_size, 1].

    Returns:
        A tensor shaped like `query`. It is computed in float64 for an 8-bit cache, and otherwise in float32.
    """
    # In float32, prefill chunking would change the last bit, and through later quantization eventually a token.
    compute_dtype = torch.float64 if layer.itemsize == 1 else torch.float32
    head_size = layer.shape[-1]
    output = torch.zeros(query.shape, device=query.device)
    output_heads = view_as_heads(output, head_size)
    query_heads = view_as_heads(apply_scale(query, query_scale), head_size)
    for step_spans, is_decode in ((spans, False), (decodes, True)):
        for query_start, query_len, kv_len, page_table_row in iter_spans(step_spans):
            mask = None
            if is_decode and beams > 1 and lineage is not None:
                mask = build_beam_mask(lineage[page_table_row, :kv_len], torch.arange(query_len, device=query.device))
                mask = limit_to_window(mask, window)
            elif is_decode and window:
                mask = build_causal_mask(torch.full((query_len,), kv_len - 1, device=query.device), kv_len, window)
            kv_pages = gather_pages(layer, pages[page_table_row], kv_len)
            kv_pages = kv_pages.to(compute_dtype, memory_format=torch.contiguous_format)
            if scale_cache is not None:
                kv_pages *= gather_pages(scale_cache, pages[page_table_row], kv_len)
            key, value = kv_pages.flatten(2, 3)[:, None, :, :kv_len]
            query_rows = slice(query_start, query_start + query_len)
            output_heads[:, :, query_rows] = attend_heads(
                query_heads[:, :, query_rows],
                key,
                value,
                causal=not is_decode,
                probabilities=probabilities,
                window=window,
                mask=mask,
            )
    return scale_attention_output_(output, value_scale, dtype or query.dtype, zero_point)
