import numpy as np
import pytest
import torch

from octavo.generators.step_runner import InputLayout


class PaddedRunner:
    """Runs steps as the CUDA graph runner does, without a GPU: padded to a bucket, and collected one step late."""

    is_asynchronous = True

    def __init__(self, step, device, use_cuda_graphs):
        self._step = torch.inference_mode()(step)
        self._device = device
        self._prepared_buckets = set()

    def prepare(self, shapes):
        """A capture runs the step on all-zero inputs, which must not disturb the running requests."""
        if tuple(shapes.values()) not in self._prepared_buckets:
            self._prepared_buckets.add(tuple(shapes.values()))
            self._run_padded({name: np.zeros(shape) for name, shape in shapes.items()}, shapes)

    def launch(self, arrays, shapes):
        self.prepare(shapes)
        result = self._run_padded(arrays, shapes)
        return lambda: result

    def _run_padded(self, arrays, shapes):
        layout = InputLayout(shapes)
        buffer = np.empty(layout.num_elements, np.int32)
        layout.fill(buffer, arrays)
        return self._step(layout.split(torch.from_numpy(buffer).to(self._device))).cpu().numpy()


@pytest.fixture
def use_padded_runner(monkeypatch):
    """Call the result to make every later engine use `PaddedRunner`."""
    return lambda: monkeypatch.setattr("octavo.generators.engine.create_step_runner", PaddedRunner)
