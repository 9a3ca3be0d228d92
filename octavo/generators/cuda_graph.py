"""Capturing an engine step as one CUDA graph per bucket, and replaying it."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from octavo.generators.step_runner import InputLayout, PendingResult, StepArrays, StepFunction, StepShapes


class CUDAGraphRunner:
    is_asynchronous = True

    def __init__(self, step: StepFunction, device: torch.device) -> None:
        self._step = torch.inference_mode()(step)
        self._device = device
        self._captured_steps: dict[tuple[tuple[int, ...], ...], _CapturedStep] = {}
        self._capture_stream = torch.cuda.Stream(device)
        self._memory_pool = torch.cuda.graph_pool_handle()

    def prepare(self, shapes: StepShapes) -> None:
        self._get_or_capture(shapes)

    def launch(self, arrays: StepArrays, shapes: StepShapes) -> PendingResult:
        with torch.cuda.device(self._device):
            return self._get_or_capture(shapes).replay(arrays)

    def _get_or_capture(self, shapes: StepShapes) -> "_CapturedStep":
        bucket = tuple(shapes.values())
        if bucket not in self._captured_steps:
            self._captured_steps[bucket] = self._capture(shapes)
        return self._captured_steps[bucket]

    def _capture(self, shapes: StepShapes) -> "_CapturedStep":
        captured = _CapturedStep(shapes, self._device)
        torch.cuda.synchronize(self._device)
        with torch.cuda.device(self._device), torch.cuda.stream(self._capture_stream):
            self._step(captured.inputs)  # compiles the kernels, which is not possible during capture
            with _disable_garbage_collection():  # destroying another CUDA graph would invalidate the capture
                captured.graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")
                try:
                    captured.result = self._step(captured.inputs)
                finally:
                    captured.graph.capture_end()
        torch.cuda.synchronize(self._device)
        return captured


class _CapturedStep:
    """A CUDA graph with its input buffer and its result, both at fixed addresses."""

    result: Tensor

    def __init__(self, shapes: StepShapes, device: torch.device) -> None:
        self._layout = InputLayout(shapes)
        self._device_buffer = torch.zeros(self._layout.num_elements, dtype=torch.int32, device=device)
        self.inputs = self._layout.split(self._device_buffer)
        self.graph = torch.cuda.CUDAGraph()

    def replay(self, arrays: StepArrays) -> PendingResult:
        host_buffer = torch.empty(self._layout.num_elements, dtype=torch.int32, pin_memory=True)
        self._layout.fill(host_buffer.numpy(), arrays)
        self._device_buffer.copy_(host_buffer, non_blocking=True)
        self.graph.replay()
        host_result = self.result.to("cpu", non_blocking=True)
        copy_finished = torch.cuda.current_stream().record_event()

        def wait_for_result() -> np.ndarray:
            copy_finished.synchronize()
            return host_result.numpy()

        return wait_for_result


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
