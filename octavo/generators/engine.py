"""The base class of the generator and the encoder: submit requests, then call `step` until none is left."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from octavo.generators.cuda_graph import CUDAGraphRunner
from octavo.generators.logprobs import TokenLogprobs
from octavo.generators.search import FinishReason
from octavo.generators.step_runner import EagerRunner, StepFunction, StepRunner, StepShapes
from octavo.ops.step import Sample


class Output(NamedTuple):
    key: Any  # the request id that was passed to `submit`
    values: np.ndarray  # a generator's new tokens, or an encoder's logits
    finished: bool
    text: str = ""  # the text that the new tokens complete, if the generator has a tokenizer
    finish_reason: FinishReason | None = None  # set in a generator's last output
    logprobs: TokenLogprobs | None = None  # of the new token, if the request asked for them


PendingOutputs = Callable[[], list[Output]]  # waits for a step, and returns its outputs


def create_step_runner(step: StepFunction, device: torch.device, use_cuda_graphs: bool) -> StepRunner:
    if device.type == "cuda" and use_cuda_graphs:
        return CUDAGraphRunner(step, device)
    return EagerRunner(step, device)


class Engine(ABC):
    def __init__(self, step: StepFunction, device: torch.device, use_cuda_graphs: bool) -> None:
        self._step_runner = create_step_runner(step, device, use_cuda_graphs)
        self._in_flight: PendingOutputs | None = None

    @abstractmethod
    def check(self, sample: Sample) -> None:
        """Raise `InputError` if the engine can never run `sample`."""

    @abstractmethod
    def submit(self, key: Hashable, sample: Sample) -> None:
        """Queue `sample` under the request id `key`."""

    @property
    @abstractmethod
    def _has_requests(self) -> bool: ...

    @abstractmethod
    def _launch(self) -> PendingOutputs | None:
        """Schedule and start a step. Returns None if there is nothing to run."""

    @abstractmethod
    def _list_buckets(self) -> list[StepShapes]:
        """List every padded step size, largest first, so that later CUDA graphs reuse the first one's memory."""

    @property
    def busy(self) -> bool:
        return self._has_requests or self._in_flight is not None

    def warm_up(self) -> None:
        """Compile the kernels and capture the CUDA graphs, so that a timed run includes neither."""
        if self._step_runner.is_asynchronous:
            for shapes in self._list_buckets():
                self._step_runner.prepare(shapes)

    def step(self) -> list[Output]:
        """Launch a step, and return the outputs that are ready.

        On a GPU these are the previous step's outputs, so that the device never waits for the host.
        """
        pending = self._launch()
        if self._step_runner.is_asynchronous:
            pending, self._in_flight = self._in_flight, pending
        return pending() if pending else []

    def stream(self, samples: Sequence[Sample]) -> Iterator[Output]:
        """Run `samples` to completion. Each output's key is its sample's index."""
        for sample in samples:
            self.check(sample)
        for index, sample in enumerate(samples):
            self.submit(index, sample)
        while self.busy:
            yield from self.step()
