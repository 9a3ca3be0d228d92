"""The CPU kernel of `paged_attention` for an INT8 KV cache: it maps a step's spans onto `int8_attention`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.ops.cpu.inductor_utils import INT8_PER_WORD
from octavo.ops.cpu.int8_attention import KV_CHUNK_SIZE, attend_query_block
from octavo.ops.cpu.int8_gemm import has_vnni
from octavo.ops.reference.attention import scale_attention_output_
from octavo.ops.reference.masks import build_beam_mask, build_causal_mask, limit_to_window
from octavo.ops.reference.paged_attention import gather_pages, paged_attention
from octavo.ops.registry import register_kernel
from octavo.ops.step import PAGE_SIZE, iter_spans

QUERY_BLOCK_SIZE = 128  # the scores of this many prefill queries stay in cache


class _QueryBlock(NamedTuple):
    first_query: int  # the index within the span
    first_key: int
    mask: Tensor  # [num_queries, num_keys], from those two indices


def _pad_kv_len(kv_len: int) -> int:
    """Round up to a multiple of PAGE_SIZE, because oneDNN generates code for each new GEMM shape."""
    return -(-kv_len // PAGE_SIZE) * PAGE_SIZE


def _run_decode_batch(
    decode_function: Callable[..., Tensor],
    query: Tensor,
    scale: Tensor,
    kv_cache: Tensor,
    decodes: Tensor,
    pages: Tensor,
    window: int,
    scale_cache: Tensor | None,
) -> Tensor:
    """Lay out the arguments of `attend_decode_batch`, and call `decode_function` with them."""
    _, _, _, page_size, head_size = kv_cache.shape
    load_dtype = torch.int8 if has_vnni() or head_size % INT8_PER_WORD else torch.int32
    _, _, kv_lens, page_table_rows = decodes.unbind(1)
    max_num_pages = -(-int(kv_lens.max()) // page_size)
    page_table = pages[:, :max_num_pages].index_select(0, page_table_rows)
    chunked_cache = kv_cache.view(load_dtype).unflatten(3, (-1, KV_CHUNK_SIZE))
    kv_starts = kv_lens - window if window else torch.zeros_like(kv_lens)
    chunked_scales = None if scale_cache is None else scale_cache[..., 0].unflatten(3, (-1, KV_CHUNK_SIZE))
    return decode_function(query.view(load_dtype), scale, chunked_cache, page_table, kv_starts, kv_lens, chunked_scales)


def _build_decode_mask(num_beams: int, kv_len: int, ancestry: Tensor | None, window: int) -> Tensor:
    """Return the [num_beams, padded kv_len] mask of one sequence's beams, which all follow the last key."""
    num_keys = _pad_kv_len(kv_len)
    mask = build_causal_mask(torch.full((num_beams,), kv_len - 1), num_keys)
    if ancestry is not None:
        mask &= build_beam_mask(ancestry[:num_keys], torch.arange(num_beams))
    return limit_to_window(mask, window)


def _iter_prefill_blocks(query_len: int, kv_len: int, window: int) -> Iterator[_QueryBlock]:
    """Split a prefill span into blocks, each without the pages that precede all of its queries' windows."""
    context_len = kv_len - query_len
    for start in range(0, query_len, QUERY_BLOCK_SIZE):
        first_position = context_len + start
        end_position = min(first_position + QUERY_BLOCK_SIZE, kv_len)
        first_key = max(first_position + 1 - window, 0) // PAGE_SIZE * PAGE_SIZE if window else 0
        positions = torch.arange(first_position - first_key, end_position - first_key)
        mask = build_causal_mask(positions, _pad_kv_len(end_position) - first_key, window)
        yield _QueryBlock(first_query=start, first_key=first_key, mask=mask)


def _can_implement(layer: Tensor, query_scale: Tensor | None, probabilities: str, **_: Any) -> bool:
    return layer.dtype == torch.int8 and query_scale is not None and probabilities == "float"


@register_kernel(paged_attention, "cpu", can_implement=_can_implement)
def compute_int8_paged_attention(
    query: Tensor,
    layer: Tensor,
    spans: Tensor,
    decodes: Tensor,
    pages: Tensor,
    lineage: Tensor | None,
    beams: int,
    query_scale: Tensor,
    value_scale: Tensor | None = None,
    dtype: torch.dtype | None = None,
    zero_point: int = 0,
    window: int = 0,
    scale_cache: Tensor | None = None,
    *,
    block_function: Callable[..., Tensor] = attend_query_block,
    decode_function: Callable[..., Tensor] | None = None,
) -> Tensor:
    """Compute `paged_attention` in fixed point.

    A compiled graph passes compiled versions of `attend_query_block` and `attend_decode_batch` as `block_function` and
    `decode_function`. Without the latter, or with beam search, decodes run one sequence at a time.
    """
    _, _, num_kv_heads, _, head_size = layer.shape
    num_tokens = len(query)
    ancestry = lineage if beams > 1 else None
    query = query.view(num_tokens, num_kv_heads, -1, head_size)
    scale = (query_scale * head_size**-0.5).view(len(query_scale), num_kv_heads, -1, 1).expand(num_tokens, -1, -1, -1)
    output = torch.zeros(query.shape)
    mask_dtype = torch.bool if has_vnni() else torch.float32  # without AVX-512, Inductor's byte loads stall

    remaining_spans = [(spans, False)]
    if decode_function is not None and ancestry is None and len(decodes) > 0:
        rows = slice(len(decodes))  # the decode tokens come first in a step
        output[rows] = _run_decode_batch(
            decode_function, query[rows], scale[rows], layer, decodes, pages, window=window, scale_cache=scale_cache
        )
    else:
        remaining_spans.append((decodes, True))

    for step_spans, is_decode in remaining_spans:
        for query_start, query_len, kv_len, page_table_row in iter_spans(step_spans):
            page_ids = pages[page_table_row]
            keys, values = gather_pages(layer, page_ids, _pad_kv_len(kv_len)).flatten(2, 3)
            token_scales = None
            if scale_cache is not None:
                token_scales = gather_pages(scale_cache, page_ids, _pad_kv_len(kv_len)).flatten(2)
            blocks: Iterable[_QueryBlock]
            if is_decode:
                sequence_ancestry = None if ancestry is None else ancestry[page_table_row]
                decode_mask = _build_decode_mask(query_len, kv_len, sequence_ancestry, window)
                blocks = [_QueryBlock(first_query=0, first_key=0, mask=decode_mask)]
            else:
                blocks = _iter_prefill_blocks(query_len, kv_len, window)
            for first_query, first_key, mask in blocks:
                num_queries, num_keys = mask.shape
                rows = slice(query_start + first_query, query_start + first_query + num_queries)
                kv_rows = slice(first_key, first_key + num_keys)
                block_scales = None if token_scales is None else token_scales[:, :, kv_rows]
                output[rows] = block_function(
                    query[rows], scale[rows], keys[:, kv_rows], values[:, kv_rows], mask.to(mask_dtype), block_scales
                )
    return scale_attention_output_(output.flatten(1), value_scale, dtype or query.dtype, zero_point)
