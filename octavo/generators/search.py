"""Decoding options, and the interface of a token search on the device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from octavo import defaults
from octavo.errors import InputError, require_choice, require_finite_numbers, require_integers
from octavo.generators.logprobs import TokenLogprobs
from octavo.generators.sampling_params import SamplingParams
from octavo.generators.scheduler import Request
from octavo.generators.step_runner import StepArrays, StepShapes

MAX_BEAMS = 16

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Decoding:
    """Decoding options, with the semantics of transformers' `generate`."""

    max_new_tokens: int = defaults.MAX_NEW_TOKENS
    min_new_tokens: int = 0
    stop_ids: Sequence[int] = ()
    beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    sampling: SamplingParams = field(default_factory=SamplingParams)  # for a request that is submitted without any

    def __post_init__(self) -> None:
        require_integers(1, max_new_tokens=self.max_new_tokens, beams=self.beams)
        require_integers(0, min_new_tokens=self.min_new_tokens)
        require_finite_numbers(length_penalty=self.length_penalty)
        require_choice("early_stopping", self.early_stopping, (True, False, "never"))
        for stop_id in self.stop_ids:
            require_integers(0, stop_id=stop_id)
        if self.beams > MAX_BEAMS:
            raise InputError(f"beams must be from 1 to {MAX_BEAMS}, got {self.beams}")
        self.validate_sampling(self.sampling)

    def validate_sampling(self, sampling: SamplingParams) -> None:
        if self.beams > 1 and sampling != SamplingParams(seed=sampling.seed):
            raise InputError(f"beam search (beams={self.beams}) takes no sampling options, stop strings or logprobs")


class SamplingMetadata(NamedTuple):
    """int32 `[num_requests]` tensors, for the requests that sample a token in a step."""

    rows: Tensor  # in the page table, and in the search's own state
    num_output_tokens: Tensor  # before this step
    max_new_tokens: Tensor
    kv_len: Tensor


class SearchResult(NamedTuple):
    tokens: np.ndarray  # those that are now final
    finish_reason: FinishReason | None
    logprobs: TokenLogprobs | None = None


class Search(ABC):
    """Chooses tokens on the device. It keeps each row's last tokens there, as the next step's input."""

    lineage: Tensor | None = None  # the beam ancestry mask of `Cache`

    def __init__(self, decoding: Decoding, num_rows: int, device: torch.device) -> None:
        self.decoding = decoding
        self.last_tokens = torch.zeros(num_rows, decoding.beams, dtype=torch.int32, device=device)
        self._stop_ids = torch.tensor(list(decoding.stop_ids), dtype=torch.int64, device=device)

    def prepare_inputs(self, requests: Sequence[Request]) -> StepArrays:
        """Return the search's own step inputs, with a row for each of the `requests` that sample in the step."""
        return {}

    def get_default_shapes(self, num_requests: int) -> StepShapes:
        """Return the shapes of `prepare_inputs` for requests with the default sampling options."""
        return {}

    @abstractmethod
    def sample(self, logits: Tensor, metadata: SamplingMetadata, inputs: dict[str, Tensor]) -> Tensor:
        """Map `[num_requests * beams, vocab_size]` logits to one int32 row per request, for `parse_result`."""

    @abstractmethod
    def parse_result(self, result: np.ndarray, request: Request) -> SearchResult:
        """Parse the row that `sample` returned for `request`."""

    def _mask_early_stop(self, scores: Tensor, metadata: SamplingMetadata) -> Tensor:
        """Mask the stop ids in `[num_requests, beams, vocab_size]` scores, in place, before `min_new_tokens`."""
        if self.decoding.min_new_tokens:
            is_too_short = (metadata.num_output_tokens < self.decoding.min_new_tokens)[:, None, None]
            scores[..., self._stop_ids] = scores[..., self._stop_ids].masked_fill(is_too_short, -torch.inf)
        return scores
