"""The `cross-entropy` workload: the mean loss of a Llama 3 head in bfloat16, by Octavo and by the baselines."""

import functools
import logging
import statistics
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.ops.head import Head
from octavo.ops.loss import cross_entropy
from octavo.perf.model_configs import LLAMA_3_1_8B
from octavo.perf.random_model import INITIALIZER_STD
from octavo.perf.results import WorkloadResult
from octavo.perf.workloads import CROSS_ENTROPY

logger = logging.getLogger(__name__)

NUM_TOKENS = 8192
CALLS_PER_RUN = 20  # long enough for the GPU to reach its power limit
BYTES_PER_MB = 1e6

LossFunction = Callable[[Tensor, Tensor, Tensor], Tensor]  # (hidden, weight, targets) -> mean loss


class _Inputs(NamedTuple):
    hidden: Tensor
    weight: Tensor
    targets: Tensor


def measure_cross_entropy(device: torch.device, repeats: int, with_baselines: bool) -> WorkloadResult:
    """Measure each implementation's forward pass, and its forward and backward passes together."""
    inputs = _create_inputs(device)
    baselines = _get_baselines() if with_baselines else {}
    implementations: dict[str, LossFunction] = {
        "octavo": functools.partial(_compute_octavo_loss, logits_dtype=torch.bfloat16),
        "octavo, float32 logits": functools.partial(_compute_octavo_loss, logits_dtype=torch.float32),
        **baselines,
    }
    results: dict[str, dict[str, Any]] = {name: {} for name in implementations}
    for key_prefix, run_passes in (("forward", _run_forward), ("both", _run_forward_backward)):
        calls = {name: functools.partial(run_passes, function, inputs) for name, function in implementations.items()}
        for name, call in calls.items():
            results[name]["loss"] = call()[0].item()  # also compiles
            results[name][f"{key_prefix}_mb"] = _measure_workspace_mb(call)
            results[name][f"{key_prefix}_runs"] = []
        for _ in range(repeats):  # interleaved, so that thermal throttling affects all equally
            for name, call in calls.items():
                results[name][f"{key_prefix}_runs"].append(_measure_milliseconds(call))
        for result in results.values():
            result[f"{key_prefix}_ms"] = statistics.median(result[f"{key_prefix}_runs"])
    return {
        "workload": CROSS_ENTROPY,
        "unit": "ms",
        "octavo": results["octavo"]["forward_ms"],
        "runs": results["octavo"]["forward_runs"],
        "valid": True,
        "peers": {name: results[name]["forward_ms"] for name in baselines},
        "forms": results,
    }


def _create_inputs(device: torch.device) -> _Inputs:
    hidden_size = LLAMA_3_1_8B["hidden_size"]
    vocab_size = LLAMA_3_1_8B["vocab_size"]
    generator = torch.Generator(device).manual_seed(0)
    hidden = torch.randn(NUM_TOKENS, hidden_size, generator=generator, device=device)
    weight = torch.randn(vocab_size, hidden_size, generator=generator, device=device).mul_(INITIALIZER_STD)
    targets = torch.randint(vocab_size, (NUM_TOKENS,), generator=generator, device=device)
    return _Inputs(hidden.bfloat16().requires_grad_(), weight.bfloat16().requires_grad_(), targets)


def _compute_octavo_loss(hidden: Tensor, weight: Tensor, targets: Tensor, *, logits_dtype: torch.dtype) -> Tensor:
    return cross_entropy(Head(hidden, weight), targets, mean=True, logits_dtype=logits_dtype)


def _compute_eager_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), targets)


def _compute_eager_bfloat16_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight), targets)


def _compute_liger_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss()(weight, hidden, targets)


def _compute_cut_cross_entropy_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(hidden, weight, targets, filter_eps=None)


def _get_baselines() -> dict[str, LossFunction]:
    baselines: dict[str, LossFunction] = {
        "eager": _compute_eager_loss,
        "eager, all bfloat16": _compute_eager_bfloat16_loss,
        "torch.compile": torch.compile(_compute_eager_loss),
    }
    optional_baselines = [
        ("Liger", "liger_kernel", _compute_liger_loss),
        ("Cut Cross Entropy", "cut_cross_entropy", _compute_cut_cross_entropy_loss),
    ]
    for name, module_name, function in optional_baselines:
        if find_spec(module_name) is None:
            logger.warning("skipping the %s baseline; install octavo[gpu-peers] to measure it", name)
        else:
            baselines[name] = function
    return baselines


@torch.no_grad()
def _run_forward(function: LossFunction, inputs: _Inputs) -> list[Tensor]:
    return [function(inputs.hidden.detach(), inputs.weight.detach(), inputs.targets)]


def _run_forward_backward(function: LossFunction, inputs: _Inputs) -> list[Tensor]:
    loss = function(inputs.hidden, inputs.weight, inputs.targets)
    return [loss, *torch.autograd.grad(loss, (inputs.hidden, inputs.weight))]


def _measure_workspace_mb(call: Callable[[], list[Tensor]]) -> float:
    """Return the peak memory of `call` beyond its inputs and outputs."""
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    output_bytes = sum(output.nbytes for output in call())
    return (torch.cuda.max_memory_allocated() - initial_bytes - output_bytes) / BYTES_PER_MB


def _measure_milliseconds(call: Callable[[], list[Tensor]]) -> float:
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(CALLS_PER_RUN):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / CALLS_PER_RUN
