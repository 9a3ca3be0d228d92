"""Teacher forcing: a decoder's outputs for given tokens, through the KV cache that generation uses."""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo.generators.kv_cache import plan_cache
from octavo.generators.model_runner import DecoderGraph
from octavo.ops.step import PAGE_SIZE, Batch, Cache, CacheShape, split_span, to_device

CHUNK_TOKENS = 512
MAX_CACHED_TOKENS = 32768  # limits the number of sequences that are in the cache at once
MIN_SEQUENCES_PER_ROW = 16  # each page table row computes its first prefix again


class ScoredSequence(NamedTuple):
    tokens: Sequence[int]
    start: int = 1  # the index of the first token to predict


class LogitsChunk(NamedTuple):
    sequence_index: int
    start: int  # row `i` predicts the sequence's token `start + i`
    logits: Tensor  # [num_rows, vocab_size]


class _Chunk(NamedTuple):
    """Input positions `start` to `end` of a sequence, with outputs from `output_start` on."""

    row: int
    sequence_index: int
    tokens: Sequence[int]
    start: int
    end: int
    output_start: int
    prompt_length: int


def run_teacher_forced(
    graph: DecoderGraph, shape: CacheShape, tokens: Sequence[int], device: torch.device, num_decode_steps: int = 0
) -> Iterator[Any]:
    """Yield the graph's output for each chunk of `tokens`. The last `num_decode_steps` tokens run as decodes."""
    runner = _ChunkRunner(graph, shape, len(tokens), max_rows=1, device=device)
    num_prefill_tokens = len(tokens) - num_decode_steps
    boundaries = [*range(0, num_prefill_tokens, CHUNK_TOKENS), *range(num_prefill_tokens, len(tokens) + 1)]
    for start, end in itertools.pairwise(boundaries):
        chunk = _Chunk(
            row=0,
            sequence_index=0,
            tokens=tokens,
            start=start,
            end=end,
            output_start=start,
            prompt_length=num_prefill_tokens,
        )
        yield runner.run([chunk], is_decode=start >= num_prefill_tokens)


def iter_prompt_logits(
    graph: DecoderGraph,
    shape: CacheShape,
    sequences: Sequence[ScoredSequence],
    device: torch.device,
    share_prefixes: bool = True,
) -> Iterator[LogitsChunk]:
    """Yield the logits that predict each sequence's tokens from `start` on. Each sequence's chunks are in order.

    The sequences are sorted and split among page table rows. A sequence overwrites the one before it in its row. With
    `share_prefixes` it keeps their common prefix, so the choices of one question compute their context once.
    """
    indices = [index for index, sequence in enumerate(sequences) if sequence.start < len(sequence.tokens)]
    if not indices:
        return
    indices.sort(key=lambda index: list(sequences[index].tokens))
    max_length = max(len(sequences[index].tokens) for index in indices) - 1
    max_rows = min(math.ceil(len(indices) / MIN_SEQUENCES_PER_ROW), math.ceil(MAX_CACHED_TOKENS / max_length))
    runner = _ChunkRunner(graph, shape, max_length, max_rows=max_rows, device=device)
    index_groups = np.array_split(indices, runner.num_rows)
    queues = deque(_plan_row(row, group.tolist(), sequences, share_prefixes) for row, group in enumerate(index_groups))

    while queues:
        chunks = _take_step(queues)
        logits = runner.run(chunks, is_decode=False)
        offset = 0
        for chunk in chunks:
            num_rows = chunk.end - chunk.output_start
            if num_rows > 0:
                yield LogitsChunk(chunk.sequence_index, chunk.output_start + 1, logits[offset : offset + num_rows])
                offset += num_rows


def _plan_row(row: int, indices: list[int], sequences: Sequence[ScoredSequence], share_prefixes: bool) -> deque[_Chunk]:
    chunks: deque[_Chunk] = deque()
    cached_tokens: Sequence[int] = ()
    for index in indices:
        input_tokens = sequences[index].tokens[:-1]
        output_start = sequences[index].start - 1
        num_reused = min(_count_common_prefix(cached_tokens, input_tokens), output_start)
        for start in range(num_reused, len(input_tokens), CHUNK_TOKENS):
            end = min(start + CHUNK_TOKENS, len(input_tokens))
            chunks.append(_Chunk(row, index, input_tokens, start, end, max(start, output_start), len(input_tokens)))
        if share_prefixes:
            cached_tokens = input_tokens
    return chunks


def _count_common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    mismatches = (index for index, (token, other) in enumerate(zip(first, second)) if token != other)
    return next(mismatches, min(len(first), len(second)))


def _take_step(queues: deque[deque[_Chunk]]) -> list[_Chunk]:
    """Take at most one chunk from each row, round-robin, until the step has `CHUNK_TOKENS` tokens."""
    chunks = []
    num_tokens = 0
    for _ in range(len(queues)):
        queue = queues.popleft()
        chunks.append(queue.popleft())
        if queue:
            queues.append(queue)
        num_tokens += chunks[-1].end - chunks[-1].start
        if num_tokens >= CHUNK_TOKENS:
            break
    return chunks


class _ChunkRunner:
    """Runs chunks against a KV cache in which each page table row has fixed pages."""

    def __init__(
        self, graph: DecoderGraph, shape: CacheShape, max_length: int, *, max_rows: int, device: torch.device
    ) -> None:
        layout = plan_cache(
            "paged",
            shape,
            max_kv_len=max_length,
            max_sequences=max_rows,
            max_tokens=max_rows * (max_length + PAGE_SIZE),
            device=device,
        )
        self.num_rows = min(max_rows, layout.num_pages // layout.pages_per_sequence)
        self._graph = graph
        self._device = device
        self._max_kv_len = layout.max_kv_len
        self._page_size = layout.page_size
        self._kv_caches = layout.allocate(device)
        self._page_table = 1 + np.arange(self.num_rows * layout.pages_per_sequence).reshape(self.num_rows, -1)

    @torch.inference_mode()
    def run(self, chunks: Sequence[_Chunk], is_decode: bool) -> Any:
        inputs = to_device(self._build_arrays(chunks), self._device)
        no_spans = inputs["spans"][:0]
        batch = Batch(
            tokens=inputs["tokens"],
            positions=inputs["positions"],
            segments=inputs["prompt_lengths"],
            spans=no_spans if is_decode else inputs["spans"],
            outputs=inputs["logit_rows"],
        )
        cache = Cache(
            layers=self._kv_caches,
            slots=inputs["slot_mapping"],
            decodes=inputs["spans"] if is_decode else no_spans,
            pages=inputs["page_table"],
            lineage=None,
        )
        return self._graph(batch, cache)

    def _build_arrays(self, chunks: Sequence[_Chunk]) -> dict[str, np.ndarray]:
        tokens: list[int] = []
        positions: list[int] = []
        prompt_lengths: list[int] = []
        slot_mapping: list[int] = []
        logit_rows: list[int] = []
        spans = []
        for chunk in chunks:
            query_start = len(tokens)
            first_slot = self._page_size + chunk.row * self._max_kv_len  # after the null page
            tokens.extend(chunk.tokens[chunk.start : chunk.end])
            positions.extend(range(chunk.start, chunk.end))
            prompt_lengths.extend([chunk.prompt_length] * (chunk.end - chunk.start))
            slot_mapping.extend(range(first_slot + chunk.start, first_slot + chunk.end))
            logit_rows.extend(range(query_start + chunk.output_start - chunk.start, len(tokens)))
            spans += split_span((query_start, chunk.end - chunk.start, chunk.end, chunk.row), True, self._device)
        return {
            "tokens": np.array(tokens),
            "positions": np.array(positions),
            "prompt_lengths": np.array(prompt_lengths),
            "slot_mapping": np.array(slot_mapping),
            "spans": np.array(spans),
            "logit_rows": np.array(logit_rows or [0]),  # kernels do not accept zero rows
            "page_table": self._page_table,
        }
