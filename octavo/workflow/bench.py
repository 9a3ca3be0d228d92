"""The `bench` command: throughput on random weights, beside baseline implementations."""

import logging
from collections.abc import Sequence
from importlib.metadata import distributions
from pathlib import Path
from typing import TypedDict

import torch

from octavo import defaults
from octavo.errors import InputError, require_choice, require_integers, require_positive
from octavo.perf.cross_entropy import measure_cross_entropy
from octavo.perf.results import WorkloadResult
from octavo.perf.runner import WorkloadRunner
from octavo.perf.workloads import CROSS_ENTROPY, WORKLOADS
from octavo.utils.device import FLOAT_DTYPES, get_device_name, get_fastest_dtype_name, resolve_device
from octavo.utils.output_file import validate_output_file, write_json
from octavo.utils.text_io import PathLike

logger = logging.getLogger(__name__)

REPORTED_PACKAGES = (
    "torch",
    "triton",
    "transformers",
    "mlcommons-loadgen",
    "openvino",
    "nncf",
    "liger-kernel",
    "cut-cross-entropy",
)


class BenchResult(TypedDict):
    device: str
    peer_dtype: str
    versions: dict[str, str]
    results: list[WorkloadResult]


def bench(
    workloads: str | Sequence[str],
    *,
    duration: float = defaults.BENCH_DURATION_SECONDS,
    repeats: int = defaults.BENCH_REPEATS,
    peers: bool = True,
    peer_dtype: str | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    device: str | None = None,
) -> BenchResult:
    """Measure each workload at qlevel 4 through LoadGen.

    Args:
        workloads: One name or several, from docs/performance.md.
        duration: The minimum seconds of each run.
        repeats: The number of runs, whose median is reported. A Server workload has one run.
        peers: Whether to measure the baselines too.
        peer_dtype: The dtype of the transformers baseline. By default the fastest on the device.
        out: A JSON file for the result. It is rewritten after each workload, so a failure keeps the earlier ones.
        overwrite: Whether to replace an existing `out`.
        device: By default the device type that the workloads are defined for.
    """
    names = [workloads] if isinstance(workloads, str) else list(workloads)
    if not names:
        raise InputError("workloads is empty; name at least one")
    for name in names:
        require_choice("the workload", name, [*WORKLOADS, CROSS_ENTROPY])
    require_positive(duration=duration)
    require_integers(1, repeats=repeats)
    torch_device = _select_device(names, device)
    peer_dtype = peer_dtype or get_fastest_dtype_name(torch_device)
    require_choice("peer_dtype", peer_dtype, FLOAT_DTYPES)
    validate_output_file(out, overwrite=overwrite)

    report: BenchResult = {
        "device": get_device_name(torch_device),
        "peer_dtype": peer_dtype,
        "versions": _get_package_versions(),
        "results": [],
    }
    runner = WorkloadRunner(
        device=torch_device,
        duration_seconds=duration,
        repeats=repeats,
        with_baselines=peers,
        baseline_dtype=FLOAT_DTYPES[peer_dtype],
    )
    for name in names:
        if name == CROSS_ENTROPY:
            result = measure_cross_entropy(torch_device, repeats, with_baselines=peers)
        else:
            result = runner.measure(name, WORKLOADS[name])
        logger.info("%s: %.1f %s", name, result["octavo"], result["unit"])
        report["results"].append(result)
        if out is not None:
            write_json(Path(out), report)
    return report


def _select_device(names: Sequence[str], requested_device: str | None) -> torch.device:
    """Resolve the device, and validate that every workload in `names` is defined for its type."""
    device_types = {name: "cuda" if name == CROSS_ENTROPY else WORKLOADS[name].device_type for name in names}
    default_device = None if "cuda" in device_types.values() else "cpu"
    device = resolve_device(requested_device or default_device)
    for name, device_type in device_types.items():
        if device_type != device.type:
            required_device = "a GPU" if device_type == "cuda" else "the CPU"
            raise InputError(f"the workload {name} requires {required_device}, and the device is {device}")
    return device


def _get_package_versions() -> dict[str, str]:
    installed = {package.name.lower().replace("_", "-"): package.version for package in distributions()}
    return {name: installed[name] for name in REPORTED_PACKAGES if name in installed}
