"""Sizing the KV cache.

A paged cache allocates small pages as a sequence grows. A preallocated cache is the same structure with one page per
sequence, so that each layer is a dense `[2, num_sequences, num_kv_heads, max_kv_len, head_size]` tensor.
"""

import gc
import math
from typing import NamedTuple

import torch

from octavo.errors import InputError, require_choice
from octavo.ops.step import CACHE_TYPES, PAGE_SIZE, CacheShape
from octavo.utils.device import get_free_memory, get_total_memory

GPU_WORKSPACE_BYTES = 6 << 30  # reserved for activations and CUDA graphs
CPU_MEMORY_FRACTION = 0.25


class CacheLayout(NamedTuple):
    shape: CacheShape
    num_pages: int  # excluding the null page
    page_size: int
    pages_per_sequence: int
    max_sequences: int

    @property
    def max_kv_len(self) -> int:
        return self.pages_per_sequence * self.page_size

    def allocate(self, device: torch.device) -> list[torch.Tensor]:
        """Allocate each layer's cache, including the null page."""
        return self.shape.allocate(1 + self.num_pages, self.page_size, device)


def plan_cache(
    cache_type: str,
    shape: CacheShape,
    *,
    max_kv_len: int,
    max_sequences: int,
    max_tokens: int | None,
    device: torch.device,
) -> CacheLayout:
    """Size a cache for `max_sequences` of `max_kv_len`, up to `max_tokens` (by default, the memory budget)."""
    require_choice("cache", cache_type, CACHE_TYPES)
    if shape.static_paging:
        return _plan_exported_cache(shape, max_kv_len, max_sequences)
    page_size = PAGE_SIZE if cache_type == "paged" else math.ceil(max_kv_len / PAGE_SIZE) * PAGE_SIZE
    pages_per_sequence = math.ceil(max_kv_len / page_size)
    if max_tokens is None:
        max_tokens = _get_memory_budget(device) // shape.bytes_per_token - page_size
    num_pages = min(max_tokens // page_size, max_sequences * pages_per_sequence)
    if num_pages < 1:
        raise InputError(f"a KV cache of {max(max_tokens, 0)} tokens is smaller than one page of {page_size} tokens")
    return CacheLayout(shape, num_pages, page_size, pages_per_sequence, min(max_sequences, num_pages))


def _plan_exported_cache(shape: CacheShape, max_kv_len: int, max_sequences: int) -> CacheLayout:
    """A program with static shapes takes only the cache that it was exported with."""
    paging = shape.static_paging
    assert paging is not None
    layout = CacheLayout(
        shape=shape,
        num_pages=paging.num_pages,
        page_size=paging.page_size,
        pages_per_sequence=paging.pages_per_sequence,
        max_sequences=min(max_sequences, paging.num_pages),
    )
    if max_kv_len > layout.max_kv_len:
        raise InputError(
            f"a request needs {max_kv_len} tokens of KV cache, and the program has {layout.max_kv_len} per sequence; "
            "export with a larger --context"
        )
    return layout


def _get_memory_budget(device: torch.device) -> int:
    if device.type == "cpu":
        return int(CPU_MEMORY_FRACTION * get_total_memory(device))
    gc.collect()  # FX graphs have reference cycles, so a deleted model may still hold its weights
    torch.cuda.empty_cache()
    free_bytes = get_free_memory(device)
    return max(free_bytes - GPU_WORKSPACE_BYTES, free_bytes // 2)
