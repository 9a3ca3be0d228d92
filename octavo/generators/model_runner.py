"""Converts the scheduler's output to step inputs, and runs the graph and the search on them."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from octavo.generators.kv_cache import CacheLayout
from octavo.generators.scheduler import SchedulerOutput
from octavo.generators.search import SamplingMetadata, Search
from octavo.generators.step_runner import StepArrays, StepShapes, round_up_to_bucket
from octavo.ops.step import MAX_SPAN_TOKENS, Batch, Cache, split_span

DecoderGraph = Callable[[Batch, Cache], Tensor]

SPAN_FIELDS = 4  # query_start, query_len, kv_len, page_table_row
KV_LEN_FIELD = 2


class ModelRunner:
    """A step's rows are the decodes, with one row per beam, and then the prefill chunks."""

    def __init__(
        self, graph: DecoderGraph, search: Search, layout: CacheLayout, max_step_tokens: int, device: torch.device
    ) -> None:
        self._graph = graph
        self._search = search
        self._layout = layout
        self._max_step_tokens = max_step_tokens
        self._device = device
        self._num_beams = search.decoding.beams
        self._kv_caches = layout.allocate(device)
        self._page_table = np.zeros((1 + layout.max_sequences, layout.pages_per_sequence), np.int32)

    def prepare_inputs(self, scheduled: SchedulerOutput) -> tuple[StepArrays, StepShapes]:
        """Return a step's host arrays, and the shapes of its bucket."""
        for request in scheduled.requests_with_new_pages:
            self._page_table[request.row, : len(request.pages)] = request.pages
        arrays = self._build_token_arrays(scheduled) | self._build_span_arrays(scheduled)
        arrays["sampling_metadata"] = _build_sampling_metadata(scheduled)
        arrays["page_table"] = self._page_table
        shapes = self.get_padded_shapes(len(arrays["tokens"]), has_prefill=bool(scheduled.prefills))
        num_padded_requests, _ = shapes["sampling_metadata"]
        for name, array in self._search.prepare_inputs(scheduled.sampling_requests).items():
            arrays[name] = array
            shapes[name] = (num_padded_requests, array.shape[1])
        return arrays, shapes

    def get_padded_shapes(self, num_tokens: int, has_prefill: bool) -> StepShapes:
        """Return the bucket of a step whose requests have the default sampling options."""
        max_sequences = self._layout.max_sequences
        if has_prefill:
            num_tokens = min(round_up_to_bucket(num_tokens), self._max_step_tokens)
            num_requests = min(num_tokens, max_sequences)
            num_prefill_spans = num_tokens // MAX_SPAN_TOKENS + num_requests
        else:
            num_requests = min(round_up_to_bucket(num_tokens // self._num_beams), max_sequences)
            num_tokens = num_requests * self._num_beams
            num_prefill_spans = 0
        return {
            "tokens": (num_tokens,),
            "last_token_indices": (num_tokens,),
            "positions": (num_tokens,),
            "prompt_lengths": (num_tokens,),
            "slot_mapping": (num_tokens,),
            "prefill_spans": (num_prefill_spans, SPAN_FIELDS),
            "decode_spans": (num_requests, SPAN_FIELDS),
            "logit_rows": (num_requests * self._num_beams,),
            "sampling_metadata": (num_requests, len(SamplingMetadata._fields)),
            "page_table": self._page_table.shape,
            **self._search.get_default_shapes(num_requests),
        }

    def step(self, inputs: dict[str, Tensor]) -> Tensor:
        last_token_indices = inputs["last_token_indices"]
        last_tokens = self._search.last_tokens.view(-1)[last_token_indices]
        batch = Batch(
            tokens=torch.where(last_token_indices > 0, last_tokens, inputs["tokens"]),
            positions=inputs["positions"],
            segments=inputs["prompt_lengths"],
            spans=inputs["prefill_spans"],
            outputs=inputs["logit_rows"],
        )
        cache = Cache(
            layers=self._kv_caches,
            slots=inputs["slot_mapping"],
            decodes=inputs["decode_spans"],
            pages=inputs["page_table"],
            lineage=self._search.lineage,
            beams=self._num_beams,
        )
        logits = self._graph(batch, cache)
        return self._search.sample(logits, SamplingMetadata._make(inputs["sampling_metadata"].T), inputs)

    def _build_token_arrays(self, scheduled: SchedulerOutput) -> StepArrays:
        """A decode's input token is still on the device, at `last_token_indices` of the search's `last_tokens`."""
        chunks = scheduled.decodes + scheduled.prefills
        chunk_rows, starts, ends = np.array([(chunk.request.row, chunk.start, chunk.end) for chunk in chunks]).T
        sizes = ends - starts
        offsets_in_chunk = np.arange(sizes.sum()) - (sizes.cumsum() - sizes).repeat(sizes)
        rows = chunk_rows.repeat(sizes)
        kv_indices = starts.repeat(sizes) + offsets_in_chunk
        page_indices, offsets_in_page = np.divmod(kv_indices, self._layout.page_size)

        num_decode_rows = len(scheduled.decodes) * self._num_beams
        is_decode = np.arange(len(rows)) < num_decode_rows
        # `num_sampled_tokens` already counts this step's token, and the input is the token before it.
        decode_positions = [
            len(request.prompt_tokens) + request.num_sampled_tokens - 2 for request, _, _ in scheduled.decodes
        ]
        prefill_tokens = [
            [*request.prompt_tokens, *request.output_tokens][start:end] for request, start, end in scheduled.prefills
        ]
        return {
            "tokens": np.concatenate([np.zeros(num_decode_rows, int), *prefill_tokens]),
            "last_token_indices": np.where(is_decode, rows * self._num_beams + offsets_in_chunk, 0),
            "positions": np.concatenate([np.repeat(decode_positions, self._num_beams), kv_indices[num_decode_rows:]]),
            "prompt_lengths": np.repeat([len(chunk.request.prompt_tokens) for chunk in chunks], sizes),
            "slot_mapping": self._page_table[rows, page_indices] * self._layout.page_size + offsets_in_page,
        }

    def _build_span_arrays(self, scheduled: SchedulerOutput) -> StepArrays:
        num_beams = self._num_beams
        decode_spans = [
            (index * num_beams, num_beams, chunk.end, chunk.request.row)
            for index, chunk in enumerate(scheduled.decodes)
        ]
        query_start = len(decode_spans) * num_beams
        logit_rows = list(range(query_start))
        prefill_spans = []
        for request, start, end in scheduled.prefills:
            prefill_spans += split_span((query_start, end - start, end, request.row), True, self._device)
            query_start += end - start
            if end == request.num_prefill_tokens:
                logit_rows += [query_start - 1] * num_beams
        # Longest first, so that the attention kernel does not end on one long program.
        prefill_spans.sort(key=lambda span: -span[KV_LEN_FIELD])
        return {
            "decode_spans": np.array(decode_spans).reshape(-1, SPAN_FIELDS),
            "prefill_spans": np.array(prefill_spans).reshape(-1, SPAN_FIELDS),
            "logit_rows": np.array(logit_rows),
        }


def _build_sampling_metadata(scheduled: SchedulerOutput) -> np.ndarray:
    rows = [
        (request.row, request.num_sampled_tokens - 1, request.max_new_tokens, request.num_computed_tokens)
        for request in scheduled.sampling_requests
    ]
    return np.array(rows).reshape(-1, len(SamplingMetadata._fields))
