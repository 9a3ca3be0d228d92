"""The engine for encoders, which packs whole samples into each step."""

from collections import deque
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from octavo.generators.engine import Engine, Output, PendingOutputs
from octavo.generators.limits import ModelLimits
from octavo.generators.step_runner import StepShapes, round_up_to_bucket
from octavo.ops.step import MAX_SPAN_TOKENS, Batch, Sample, pack_samples

# CPU: enough rows to amortize reading the weights. GPU: 512 rows for each of an H100's 132 SMs.
DEFAULT_STEP_TOKENS = {"cpu": 1536, "cuda": 67584}
TYPICAL_SAMPLE_LENGTH = 128  # a padded step has enough spans for samples of this length


class Encoder(Engine):
    def __init__(
        self,
        graph: Callable[[Batch], Tensor],
        limits: ModelLimits,
        device: torch.device,
        step_tokens: int | None = None,
        *,
        pool: Callable[[Tensor], Tensor],
        use_cuda_graphs: bool = True,
    ) -> None:
        """`pool` maps one sample's `[num_tokens, width]` rows to its output."""
        super().__init__(lambda inputs: graph(Batch(**inputs)).float(), device, use_cuda_graphs)
        self._limits = limits
        self._pool = pool
        self._device = device
        self._max_step_tokens = max(step_tokens or DEFAULT_STEP_TOKENS[device.type], limits.max_model_len)
        self._waiting: deque[tuple[Hashable, Sample]] = deque()

    def check(self, sample: Sample) -> None:
        self._limits.check(sample.tokens)

    def submit(self, key: Hashable, sample: Sample) -> None:
        self.check(sample)
        self._waiting.append((key, sample))

    @property
    def _has_requests(self) -> bool:
        return bool(self._waiting)

    def _launch(self) -> PendingOutputs | None:
        requests = self._take_requests()
        if not requests:
            return None
        samples = [sample for _, sample in requests]
        arrays = pack_samples(samples, False, self._device)
        step_size = _compute_step_size(len(arrays["tokens"]), len(samples))
        pending_rows = self._step_runner.launch(arrays, self._get_padded_shapes(step_size))

        def collect_outputs() -> list[Output]:
            rows = torch.from_numpy(pending_rows())
            outputs = []
            start = 0
            for request_id, sample in requests:
                end = start + len(sample.tokens)
                outputs.append(Output(request_id, self._pool(rows[start:end]).numpy(), finished=True))
                start = end
            return outputs

        return collect_outputs

    def _take_requests(self) -> list[tuple[Hashable, Sample]]:
        """Dequeue the waiting requests that fit in one step."""
        requests: list[tuple[Hashable, Sample]] = []
        num_tokens = 0
        while self._waiting:
            _, sample = self._waiting[0]
            num_tokens += len(sample.tokens)
            if _compute_step_size(num_tokens, len(requests) + 1) > self._max_step_tokens:
                break
            requests.append(self._waiting.popleft())
        return requests

    def _get_padded_shapes(self, step_size: int) -> StepShapes:
        num_tokens = min(round_up_to_bucket(step_size), self._max_step_tokens)
        num_spans = num_tokens // MAX_SPAN_TOKENS + num_tokens // TYPICAL_SAMPLE_LENGTH + 1
        return dict.fromkeys(Batch._fields, (num_tokens,)) | {"spans": (num_spans, 4)}

    def _list_buckets(self) -> list[StepShapes]:
        sizes = {round_up_to_bucket(size) for size in range(1, self._max_step_tokens + 1)}
        return [self._get_padded_shapes(size) for size in sorted(sizes, reverse=True)]


def _compute_step_size(num_tokens: int, num_samples: int) -> int:
    """Return the smallest step size that has rows for `num_tokens` and spans for `num_samples`."""
    return max(num_tokens, (num_samples - 1) * TYPICAL_SAMPLE_LENGTH)
