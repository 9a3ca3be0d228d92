"""Launching an engine step: eagerly, or padded to a bucket and replayed as a CUDA graph."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from octavo.ops.step import to_device

StepArrays = dict[str, np.ndarray]
StepShapes = dict[str, tuple[int, ...]]
StepFunction = Callable[[dict[str, Tensor]], Tensor]  # takes int32 tensors; all-zero inputs change no state
PendingResult = Callable[[], np.ndarray]  # waits for a step, and returns its result

GEMM_TILE_ROWS = 128
BUCKETS_PER_POWER_OF_TWO = 16
ALIGNMENT_ELEMENTS = 4  # 16 bytes of int32, which vectorized loads require


class StepRunner(Protocol):
    is_asynchronous: bool  # `launch` returns before the step has run

    def prepare(self, shapes: StepShapes) -> None:
        """Compile and capture steps of these padded shapes ahead of their first use."""

    def launch(self, arrays: StepArrays, shapes: StepShapes) -> PendingResult:
        """Start a step on `arrays`, which an implementation may pad with zeros to `shapes`."""


class EagerRunner:
    is_asynchronous = False

    def __init__(self, step: StepFunction, device: torch.device) -> None:
        self._step = torch.inference_mode()(step)
        self._device = device

    def prepare(self, shapes: StepShapes) -> None:
        pass

    def launch(self, arrays: StepArrays, shapes: StepShapes) -> PendingResult:
        result = self._step(to_device(arrays, self._device)).cpu().numpy()
        return lambda: result


class InputLayout:
    """The offsets of a step's padded inputs in one int32 buffer, so that a step needs one host-to-device copy."""

    def __init__(self, shapes: StepShapes) -> None:
        self._shapes = shapes
        self._offsets: dict[str, int] = {}
        self.num_elements = 0
        for name, shape in shapes.items():
            self._offsets[name] = self.num_elements
            self.num_elements += math.ceil(math.prod(shape) / ALIGNMENT_ELEMENTS) * ALIGNMENT_ELEMENTS

    def split(self, buffer: Any) -> dict[str, Any]:
        """Return each input as a view of `buffer`, a flat tensor or array."""
        views = {}
        for name, shape in self._shapes.items():
            offset = self._offsets[name]
            views[name] = buffer[offset : offset + math.prod(shape)].reshape(shape)
        return views

    def fill(self, buffer: np.ndarray, arrays: StepArrays) -> None:
        """Copy `arrays` into `buffer`, padded with zero rows."""
        buffer.fill(0)
        for name, view in self.split(buffer).items():
            view[: len(arrays[name])] = arrays[name]


def round_up_to_bucket(size: int) -> int:
    """Round up to a power of two until the height of a GEMM tile, and by at most a tile or 1/16 above it."""
    if size == 0:
        return 0
    next_power_of_two = 1 << (size - 1).bit_length()
    if next_power_of_two <= GEMM_TILE_ROWS:
        return next_power_of_two
    granularity = max(GEMM_TILE_ROWS, next_power_of_two // 2 // BUCKETS_PER_POWER_OF_TWO)
    return math.ceil(size / granularity) * granularity
