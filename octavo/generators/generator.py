"""The engine for decoders: continuous batching with chunked prefill."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from octavo import defaults
from octavo.errors import InputError, require_choice, require_integers
from octavo.generators.beam_search import BeamSearch
from octavo.generators.detokenizer import IncrementalDetokenizer
from octavo.generators.engine import Engine, Output, PendingOutputs
from octavo.generators.kv_cache import CacheLayout, plan_cache
from octavo.generators.limits import ModelLimits
from octavo.generators.model_runner import DecoderGraph, ModelRunner
from octavo.generators.sampler import Sampler, draw_uniforms
from octavo.generators.sampling_params import SamplingParams
from octavo.generators.scheduler import Request, Scheduler, compute_max_kv_len
from octavo.generators.search import Decoding, Search
from octavo.generators.step_runner import StepShapes
from octavo.generators.stop_strings import StopStringFilter
from octavo.ops.step import CACHE_TYPES, CacheShape, Sample

DEFAULT_STEP_TOKENS = {"cpu": 1024, "cuda": 8448}  # GPU: 66 rows of GEMM tiles, which 132 SMs share evenly
DEFAULT_MAX_SEQUENCES = {"cpu": 32, "cuda": 512}
DEFAULT_MAX_DECODE_ROWS = 1024  # every step with a prefill is padded to this many rows of logits


@dataclass(frozen=True)
class BatchingConfig:
    """How requests share the device. None selects the device's default."""

    cache: str = defaults.CACHE
    cache_tokens: int | None = None  # the KV cache's capacity
    sequences: int | None = None  # the maximum number of running requests
    step_tokens: int | None = None  # the maximum number of tokens in a step

    def __post_init__(self) -> None:
        require_choice("cache", self.cache, CACHE_TYPES)
        require_integers(1, cache_tokens=self.cache_tokens, sequences=self.sequences, step_tokens=self.step_tokens)


class Generator(Engine):
    """Outputs each token as it is sampled, or a beam search's tokens when it finishes."""

    def __init__(
        self,
        graph: DecoderGraph,
        shape: CacheShape,
        limits: ModelLimits,
        decoding: Decoding,
        batching: BatchingConfig,
        device: torch.device,
        *,
        tokenizer: Any = None,
        use_cuda_graphs: bool = True,
    ) -> None:
        """With a `tokenizer`, outputs include their text."""
        if any(stop_id >= limits.vocab_size for stop_id in decoding.stop_ids):
            raise InputError(f"stop_ids {decoding.stop_ids} exceed the vocabulary of {limits.vocab_size} tokens")
        self.decoding = decoding
        self._limits = limits
        self._tokenizer = tokenizer
        self._requests: dict[Hashable, Request] = {}
        self._detokenizers: dict[Hashable, IncrementalDetokenizer] = {}
        self._stop_filters: dict[Hashable, StopStringFilter] = {}

        num_beams = decoding.beams
        max_step_tokens = max(batching.step_tokens or DEFAULT_STEP_TOKENS[device.type], num_beams)
        max_sequences = batching.sequences or get_default_max_sequences(device, num_beams)
        self._layout = plan_cache(
            batching.cache,
            shape,
            max_kv_len=limits.max_model_len + (decoding.max_new_tokens - 1) * (num_beams - 1),
            max_sequences=min(max_sequences, max_step_tokens // num_beams),
            max_tokens=batching.cache_tokens,
            device=device,
        )
        self.scheduler = Scheduler(
            num_pages=self._layout.num_pages,
            page_size=self._layout.page_size,
            max_sequences=self._layout.max_sequences,
            max_step_tokens=max_step_tokens,
            num_beams=num_beams,
        )
        self._search = _create_search(decoding, self._layout, limits.vocab_size, device)
        self._model_runner = ModelRunner(graph, self._search, self._layout, max_step_tokens, device)
        super().__init__(self._model_runner.step, device, use_cuda_graphs)

    def check(self, sample: Sample, max_new_tokens: int | None = None) -> None:
        if max_new_tokens is None:
            max_new_tokens = self.decoding.max_new_tokens
        if not 1 <= max_new_tokens <= self.decoding.max_new_tokens:
            raise InputError(f"max_new_tokens must be from 1 to {self.decoding.max_new_tokens}, got {max_new_tokens}")
        self._limits.check(sample.tokens, max_new_tokens)
        max_kv_len = compute_max_kv_len(len(sample.tokens), max_new_tokens, self.decoding.beams)
        if max_kv_len > self.scheduler.capacity:
            raise InputError(
                f"a request needs {max_kv_len} tokens of KV cache, and the cache holds {self.scheduler.capacity}"
            )

    def submit(
        self, key: Hashable, sample: Sample, max_new_tokens: int | None = None, sampling: SamplingParams | None = None
    ) -> None:
        """Queue `sample` under the request id `key`. The options default to those of `decoding`."""
        self.check(sample, max_new_tokens)
        max_new_tokens = max_new_tokens or self.decoding.max_new_tokens
        sampling = sampling or self.decoding.sampling
        self.decoding.validate_sampling(sampling)
        if key in self._requests:
            raise InputError(f"a request with the key {key!r} is already running")
        if self._tokenizer is not None:
            self._detokenizers[key] = IncrementalDetokenizer(self._tokenizer, sample.tokens)
            self._stop_filters[key] = StopStringFilter(sampling.stop)
        elif sampling.stop:
            raise InputError("stop strings need a tokenizer")
        uniforms = draw_uniforms(sampling, sample.tokens, max_new_tokens)
        self._requests[key] = Request(key, sample.tokens, max_new_tokens, sampling, uniforms)
        self.scheduler.add(self._requests[key])

    def cancel(self, key: Hashable) -> None:
        """Free a request's pages, and drop its remaining output. Does nothing if the request has finished."""
        if key in self._requests:
            self.scheduler.finish(self._requests.pop(key))
            self._detokenizers.pop(key, None)
            self._stop_filters.pop(key, None)

    @property
    def _has_requests(self) -> bool:
        return bool(self._requests)

    def _launch(self) -> PendingOutputs | None:
        scheduled = self.scheduler.schedule()
        if not scheduled.decodes and not scheduled.prefills:
            return None
        arrays, shapes = self._model_runner.prepare_inputs(scheduled)
        pending_results = self._step_runner.launch(arrays, shapes)

        def collect_outputs() -> list[Output]:
            # A request may have been cancelled, or have stopped, while this step was in flight.
            results = zip(scheduled.sampling_requests, pending_results())
            outputs = [self._process_result(request, result) for request, result in results if not request.is_finished]
            return [output for output in outputs if len(output.values) > 0]

        return collect_outputs

    def _process_result(self, request: Request, result: np.ndarray) -> Output:
        request_id = request.request_id
        tokens, finish_reason, logprobs = self._search.parse_result(result, request)
        request.output_tokens += tokens.tolist()
        text = ""
        if self._tokenizer is not None:
            is_last = finish_reason is not None
            stop_filter = self._stop_filters[request_id]
            text = stop_filter.push(self._detokenizers[request_id].push(tokens, is_last), is_last)
            if stop_filter.has_stopped:
                finish_reason = "stop"
        if finish_reason is not None:
            self.cancel(request_id)
        return Output(request_id, tokens, finish_reason is not None, text, finish_reason, logprobs)

    def _list_buckets(self) -> list[StepShapes]:
        get_shapes = self._model_runner.get_padded_shapes
        prefill_sizes = range(self.scheduler.max_step_tokens, 0, -1)
        decode_sizes = range(self._layout.max_sequences * self.decoding.beams, 0, -self.decoding.beams)
        prefill_buckets = [get_shapes(num_tokens, has_prefill=True) for num_tokens in prefill_sizes]
        decode_buckets = [get_shapes(num_tokens, has_prefill=False) for num_tokens in decode_sizes]
        return prefill_buckets + decode_buckets


def get_default_max_sequences(device: torch.device, num_beams: int) -> int:
    return min(DEFAULT_MAX_SEQUENCES[device.type], DEFAULT_MAX_DECODE_ROWS // num_beams)


def _create_search(decoding: Decoding, layout: CacheLayout, vocab_size: int, device: torch.device) -> Search:
    num_rows = 1 + layout.max_sequences
    if decoding.beams > 1:
        return BeamSearch(decoding, num_rows, layout.max_kv_len, device)
    return Sampler(decoding, num_rows, vocab_size, device)
