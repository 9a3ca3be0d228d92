"""The JSON results of the benchmarks. The keys are released."""

from typing import Any, NotRequired, TypedDict

from octavo.runtime.model_info import Provenance


class WorkloadResult(TypedDict):
    workload: str
    unit: str
    octavo: float  # the median of `runs`
    runs: list[float]
    valid: bool
    peers: dict[str, float]  # each baseline's result, in `unit`

    # Model workloads:
    loadgen: NotRequired[dict[str, float]]  # the last run's metrics
    least_seconds: NotRequired[float]  # the minimum duration of a run
    start_up_seconds: NotRequired[float]
    device: NotRequired[str]
    qlevel: NotRequired[int | None]
    kernels: NotRequired[str]
    compiled: NotRequired[bool]
    provenance: NotRequired[Provenance]

    # Model workloads on a GPU:
    peak_memory_gb: NotRequired[float]
    kernel_shares: NotRequired[dict[str, float]]  # the fraction of time, by kernel category
    floor_ms: NotRequired[dict[str, float]]  # the roofline bound per sample, by kernel category

    # The cross-entropy workload:
    forms: NotRequired[dict[str, dict[str, Any]]]  # the times and memory of each implementation
