"""Greedy search and random sampling on the device, with options per request."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo.generators.logprobs import LOGPROBS_WIDTH, pack_logprobs, unpack_logprobs
from octavo.generators.sampling_params import SamplingParams
from octavo.generators.scheduler import Request
from octavo.generators.search import Decoding, FinishReason, SamplingMetadata, Search, SearchResult
from octavo.generators.step_runner import StepArrays, StepShapes
from octavo.ops.reference.sampling import sample_tokens
from octavo.utils.hashing import hash_value

MIN_TEMPERATURE = 1e-5  # keeps a tiny positive temperature from rounding to greedy search's 0, or overflowing


class _Features(NamedTuple):
    """The step inputs that some request needs. The others have no columns, so a greedy step costs only an argmax."""

    randomness: bool  # temperature, uniform
    truncation: bool  # top_k, top_p
    penalty: bool
    logprobs: bool

    @classmethod
    def from_params(cls, params: Iterable[SamplingParams]) -> "_Features":
        distinct_params = set(params)
        return cls(
            randomness=any(sampling.temperature > 0 for sampling in distinct_params),
            truncation=any(sampling.is_truncated for sampling in distinct_params),
            penalty=any(sampling.repetition_penalty != 1 for sampling in distinct_params),
            logprobs=any(sampling.logprobs is not None for sampling in distinct_params),
        )


class Sampler(Search):
    """A request's random numbers are drawn when it is submitted, so batching and preemption do not change them."""

    def __init__(self, decoding: Decoding, num_rows: int, vocab_size: int, device: torch.device) -> None:
        super().__init__(decoding, num_rows, device)
        self._seen_tokens = torch.zeros(num_rows, vocab_size, dtype=torch.bool, device=device)

    def prepare_inputs(self, requests: Sequence[Request]) -> StepArrays:
        """Return one int32 row per request in each input. Floats are stored as their bits."""
        params = [request.sampling for request in requests]
        features = _Features.from_params(params)
        arrays = {name: np.zeros(shape, np.int32) for name, shape in _get_shapes(features, len(requests)).items()}
        if features.randomness:
            temperatures = [sampling.temperature and max(sampling.temperature, MIN_TEMPERATURE) for sampling in params]
            arrays["randomness"][:, 0] = _to_bits(temperatures)
            arrays["randomness"][:, 1] = _to_bits([_get_uniform(request) for request in requests])
        if features.truncation:
            vocab_size = self._seen_tokens.shape[1]
            arrays["truncation"][:, 0] = [min(sampling.top_k, vocab_size) for sampling in params]
            arrays["truncation"][:, 1] = _to_bits([sampling.top_p for sampling in params])
        if features.penalty:
            # The logarithm makes a row of padding, which is zero, mean no penalty.
            arrays["penalty"][:, 0] = _to_bits(np.log([sampling.repetition_penalty for sampling in params]))
            self._initialize_seen_tokens(requests)
        return arrays

    def get_default_shapes(self, num_requests: int) -> StepShapes:
        return _get_shapes(_Features.from_params([self.decoding.sampling]), num_requests)

    def sample(self, logits: Tensor, metadata: SamplingMetadata, inputs: dict[str, Tensor]) -> Tensor:
        """Each result row holds the token and, if a request needs them, the packed log-probabilities."""
        logprobs = logits.log_softmax(1, torch.float32) if inputs["logprobs"].shape[1] else None
        if inputs["penalty"].shape[1]:
            penalty = inputs["penalty"].view(torch.float32).exp()
            penalized_logits = torch.where(logits < 0, logits * penalty, logits / penalty)
            logits = torch.where(self._seen_tokens[metadata.rows], penalized_logits, logits)
        logits = self._mask_early_stop(logits[:, None], metadata)[:, 0]
        tokens = _choose_tokens(logits, inputs["randomness"], inputs["truncation"])

        self.last_tokens[metadata.rows] = tokens[:, None]
        if inputs["penalty"].shape[1]:
            self._seen_tokens[metadata.rows, tokens] = torch.ones_like(tokens, dtype=torch.bool)
        if logprobs is None:
            return tokens[:, None]
        return torch.cat([tokens[:, None], pack_logprobs(logprobs, tokens)], 1)

    def parse_result(self, result: np.ndarray, request: Request) -> SearchResult:
        tokens = result[:1]
        finish_reason: FinishReason | None = None
        if int(tokens[0]) in self.decoding.stop_ids:
            finish_reason = "stop"
        elif len(request.output_tokens) + 1 == request.max_new_tokens:
            finish_reason = "length"
        num_top = request.sampling.logprobs
        logprobs = None if num_top is None else unpack_logprobs(result[1 : 1 + LOGPROBS_WIDTH], num_top)
        return SearchResult(tokens, finish_reason, logprobs)

    def _initialize_seen_tokens(self, requests: Sequence[Request]) -> None:
        """Mark the tokens of each penalized request whose prefill ends in this step."""
        for request in requests:
            ends_prefill = request.num_computed_tokens == request.num_prefill_tokens
            if ends_prefill and request.sampling.repetition_penalty != 1:
                is_seen = torch.zeros(self._seen_tokens.shape[1], dtype=torch.bool)
                is_seen[[*map(int, request.prompt_tokens), *request.output_tokens]] = True
                self._seen_tokens[request.row].copy_(is_seen, non_blocking=True)


def draw_uniforms(sampling: SamplingParams, prompt_tokens: Sequence[int], count: int) -> np.ndarray | None:
    """Draw a request's random numbers. The prompt is part of the seed, so that one seed gives independent requests."""
    if sampling.temperature == 0:
        return None
    seed = None
    if sampling.seed is not None:
        seed = [sampling.seed, int(hash_value(list(map(int, prompt_tokens))), 16)]
    return np.random.default_rng(seed).random(count, np.float32)


def _get_shapes(features: _Features, num_requests: int) -> StepShapes:
    return {
        "randomness": (num_requests, 2 if features.randomness else 0),
        "truncation": (num_requests, 2 if features.truncation else 0),
        "penalty": (num_requests, 1 if features.penalty else 0),
        "logprobs": (num_requests, 1 if features.logprobs else 0),
    }


def _get_uniform(request: Request) -> float:
    return 0.0 if request.uniforms is None else request.uniforms[request.num_sampled_tokens - 1]


def _to_bits(values: Sequence[float] | np.ndarray) -> np.ndarray:
    return np.array(values, np.float32).view(np.int32)


def _choose_tokens(logits: Tensor, randomness: Tensor, truncation: Tensor) -> Tensor:
    if not randomness.shape[1]:
        return logits.argmax(1).int()
    temperature, uniform = randomness.view(torch.float32).T
    if not truncation.shape[1]:
        return sample_tokens(logits, temperature, uniform, None, None)
    return sample_tokens(logits, temperature, uniform, truncation[:, 0], truncation.view(torch.float32)[:, 1])
