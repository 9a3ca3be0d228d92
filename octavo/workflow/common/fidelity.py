"""Fidelity: how closely a model predicts the float model's own outputs, beside the same measure for bfloat16."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from octavo.generators.prompt_logits import ScoredSequence
from octavo.runtime.model import Model
from octavo.utils.device import get_free_memory
from octavo.utils.logging import track_progress
from octavo.workflow.common.benchmark_job import BenchmarkJob
from octavo.workflow.common.divergence import compare_decoder, compare_encoder, iter_reference_heads
from octavo.workflow.common.fidelity_statistics import Fidelity, SampleFidelity, summarize_fidelity

logger = logging.getLogger(__name__)

MAX_DECODER_SAMPLES = 64  # an encoder's predictions are its responses, so all of its samples are compared
MIN_BFLOAT16_SAMPLES = 4  # with fewer, the interval spans orders of magnitude
MAX_BFLOAT16_TOKENS = {"cpu": 1024, "cuda": 65536}
MEMORY_MARGIN = 1.25  # over the size of the weights, for activations and the KV cache


class FloatReference:
    """The float model's predictions. They reference only the weight of its head, so the model can be freed."""

    def __init__(self, float_job: BenchmarkJob, responses: Sequence[bytes]) -> None:
        self._responses = responses
        self._sequences: list[ScoredSequence] = []
        if float_job.decoding:
            for sample, response in zip(float_job.task.samples[:MAX_DECODER_SAMPLES], responses):
                completion = np.frombuffer(response, float_job.benchmark.response_dtype).tolist()
                self._sequences.append(ScoredSequence([*sample.tokens, *completion], start=len(sample.tokens)))
        self._heads = list(iter_reference_heads(float_job.model, track_progress(self._sequences, "teacher forcing")))

    def measure(self, job: BenchmarkJob, responses: Sequence[bytes]) -> list[SampleFidelity]:
        """Return the fidelity of `job.model` for each of the first rows. `responses` are that model's."""
        if job.decoding:
            return compare_decoder(job.model, self._sequences, self._heads)
        return compare_encoder(job, responses, self._responses)

    def measure_bfloat16(self, float_job: BenchmarkJob) -> Fidelity | None:
        """Compare bfloat16 with float32 on the first samples, by running the float model in the other dtype."""
        model = float_job.model
        dtype = torch.bfloat16 if model.dtype == torch.float32 else torch.float32
        parameter_count = sum(shape.numel() for shape in model.checkpoint.parameter_shapes.values())
        if MEMORY_MARGIN * parameter_count * dtype.itemsize > get_free_memory(model.device):
            logger.warning("bfloat16's fidelity is not measured: a copy of the model in %s does not fit", dtype)
            return None
        job = replace(float_job, model=Model.from_checkpoint(model.checkpoint, device=model.device, dtype=dtype))
        sample_count = self._count_bfloat16_samples(job)
        _ = job.model.lowered  # traced outside the mode
        with _Float32GemmMode() if model.device.type == "cpu" else nullcontext():
            if job.decoding:
                fidelities = compare_decoder(job.model, self._sequences[:sample_count], self._heads)
            else:
                fidelities = compare_encoder(job, job.generate_responses(slice(sample_count)), self._responses)
        return summarize_fidelity(fidelities)

    def _count_bfloat16_samples(self, job: BenchmarkJob) -> int:
        lengths = [len(sequence.tokens) for sequence in self._sequences or job.task.samples]
        is_within_budget = np.cumsum(lengths) <= MAX_BFLOAT16_TOKENS[job.model.device.type]
        return max(int(is_within_budget.sum()), MIN_BFLOAT16_SAMPLES)


class _Float32GemmMode(TorchFunctionMode):
    """Runs `F.linear` as bfloat16 hardware does: it accumulates in float32, and rounds the result once.

    PyTorch's own bfloat16 GEMM is many times slower on a CPU without AVX-512 BF16.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if function is F.linear:
            function = _apply_linear_in_float32
        return function(*arguments, **(options or {}))


def _apply_linear_in_float32(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(input.float(), weight.float(), None if bias is None else bias.float()).to(input.dtype)
