"""The inputs of a graph for one engine step.

All step metadata is int32 tensors, and zero is valid padding for each: an empty span, the null page, the null page
table row. One captured CUDA graph therefore serves every step of the same padded size.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

MAX_SPAN_TOKENS = 64  # the maximum query_len that one program of the GPU attention kernel processes
PAGE_SIZE = 64  # every page size is a multiple of this, so no block of keys crosses a page boundary
CACHE_TYPES = ("paged", "preallocated")

# Consecutive query tokens of one sequence: (query_start, query_len, kv_len, kv_location). `kv_location` is the
# sequence's page table row or, without a KV cache, the packed index of its first key.
Span = tuple[int, int, int, int]


class Batch(NamedTuple):
    """Sequences packed end to end, without padding."""

    tokens: Tensor  # [num_tokens]
    positions: Tensor  # [num_tokens]
    segments: Tensor  # [num_tokens], BERT's token type ids; with dynamic RoPE scaling, a decoder's prompt lengths
    spans: Tensor  # [num_spans, 4], a `Span` per row; with a KV cache, only the prefill spans
    outputs: Tensor  # [num_outputs], the indices of the tokens whose logits are computed


class Cache(NamedTuple):
    """A decoder's KV cache, and where this step writes and reads it."""

    # One [2, num_pages, num_kv_heads, page_size, head_size] tensor per layer, in which page 0 is the null page.
    # With per-token scales, one float32 [2, num_pages, num_kv_heads, page_size, 1] scale cache per layer follows.
    layers: list[Tensor]
    slots: Tensor  # [num_tokens], the slot mapping: page * page_size + offset
    decodes: Tensor  # [num_decodes, 4], a `Span` per decoding sequence, with one query token per beam
    pages: Tensor  # [num_rows, max_pages_per_sequence], the page table
    lineage: Tensor | None  # [num_rows, max_kv_len]; bit b is set if beam b descends from the key; unused for one beam
    beams: int = 1


class Paging(NamedTuple):
    """The page layout of a KV cache."""

    num_pages: int  # excluding the null page
    page_size: int
    pages_per_sequence: int


class CacheShape(NamedTuple):
    """The KV cache that a graph requires."""

    num_layers: int
    num_kv_heads: int
    head_size: int
    dtype: torch.dtype
    static_paging: Paging | None = None  # the layout that a static-shape program was exported with
    has_token_scales: bool = False

    @property
    def bytes_per_token(self) -> int:
        scale_bytes = torch.float32.itemsize if self.has_token_scales else 0
        return 2 * self.num_layers * self.num_kv_heads * (self.head_size * self.dtype.itemsize + scale_bytes)

    def allocate(self, num_pages: int, page_size: int, device: torch.device) -> list[Tensor]:
        """Return `Cache.layers`. `num_pages` includes the null page."""
        shape = (2, num_pages, self.num_kv_heads, page_size)
        # A static-shape program also reads masked entries, and uninitialized memory may contain NaN.
        create_tensor = torch.zeros if self.static_paging else torch.empty
        tensors = [
            create_tensor(*shape, self.head_size, dtype=self.dtype, device=device) for _ in range(self.num_layers)
        ]
        if self.has_token_scales:
            tensors += [create_tensor(*shape, 1, dtype=torch.float32, device=device) for _ in range(self.num_layers)]
        return tensors


class Sample(NamedTuple):
    """One tokenized input sequence."""

    tokens: Sequence[int]
    second_segment: int | None = None  # the index at which token type 1 begins


def split_span(span: Span, causal: bool, device: torch.device) -> list[Span]:
    """Split `span` to the query length that `device`'s attention kernel accepts, longest `kv_len` first."""
    query_start, query_len, kv_len, kv_location = span
    max_query_len = MAX_SPAN_TOKENS if device.type == "cuda" else query_len
    spans = []
    for start in reversed(range(0, query_len, max_query_len)):
        end = min(start + max_query_len, query_len)
        split_kv_len = kv_len - query_len + end if causal else kv_len
        spans.append((query_start + start, end - start, split_kv_len, kv_location))
    return spans


def iter_spans(spans: Tensor) -> Iterator[Span]:
    """Yield the rows of `spans` ([num_spans, 4]) that are not padding."""
    for query_start, query_len, kv_len, kv_location in spans.tolist():
        if query_len > 0:
            yield query_start, query_len, kv_len, kv_location


def pack_samples(samples: Sequence[Sample], causal: bool, device: torch.device) -> dict[str, np.ndarray]:
    """Return the fields of a `Batch` that contains all tokens of `samples` and uses no KV cache."""
    lengths = np.array([len(sample.tokens) for sample in samples])
    starts = lengths.cumsum() - lengths
    token_indices = np.arange(lengths.sum())
    positions = token_indices - starts.repeat(lengths)
    segment_boundaries = np.array([sample.second_segment or len(sample.tokens) for sample in samples])
    spans = []
    for start, length in zip(starts.tolist(), lengths.tolist()):
        spans += split_span((start, length, length, start), causal, device)
    return {
        "tokens": np.concatenate([sample.tokens for sample in samples]),
        "positions": positions,
        "segments": lengths.repeat(lengths) if causal else positions >= segment_boundaries.repeat(lengths),
        "spans": np.array(spans),
        "outputs": token_indices,
    }


def to_device(arrays: dict[str, np.ndarray], device: torch.device) -> dict[str, Tensor]:
    """Convert each array to an int32 tensor on `device`."""
    return {name: torch.from_numpy(array.astype(np.int32)).to(device) for name, array in arrays.items()}


def iter_batches(
    samples: Sequence[Sample], tokens_per_batch: int, causal: bool, device: torch.device
) -> Iterator[tuple[list[Sample], Batch]]:
    """Yield consecutive samples and their `Batch`, of about `tokens_per_batch` tokens. No sample is split."""
    end_offsets = itertools.accumulate(len(sample.tokens) for sample in samples)
    batch_indices = [(end_offset - 1) // tokens_per_batch for end_offset in end_offsets]
    for _, group in itertools.groupby(range(len(samples)), key=batch_indices.__getitem__):
        batch_samples = [samples[index] for index in group]
        yield batch_samples, Batch(**to_device(pack_samples(batch_samples, causal, device), device))
