"""The fraction of GPU time that each category of kernel takes."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

# The categories are released JSON keys of `kernel_shares` and `floor_ms`.
GEMM = "products"
ATTENTION = "attention"
NORM_AND_QUANTIZATION = "norms and rounding"
OTHER = "other"
IDLE = "idle"

_KERNEL_NAME_PREFIXES = {
    GEMM: ("gemm_", "gemv_", "dequantize_int4_kernel", "nvjet", "cutlass", "sm90_xmma"),
    ATTENTION: ("flash_attention_kernel", "merge_splits_kernel"),
    NORM_AND_QUANTIZATION: ("norm_quantize_kernel", "rope_kv_cache_kernel"),
}


class KernelEvent(NamedTuple):
    start_ns: int
    end_ns: int
    name: str


def categorize_kernel(name: str) -> str:
    for category, prefixes in _KERNEL_NAME_PREFIXES.items():
        if name.removeprefix("void ").startswith(prefixes):
            return category
    return OTHER


def compute_time_fractions(events: Iterable[KernelEvent]) -> dict[str, float]:
    """Return each category's fraction of the elapsed time, largest first. Overlap counts for the earlier kernel."""
    sorted_events = sorted(events)
    if not sorted_events:  # the profiler records no kernel if CUPTI is unavailable
        return {}
    durations: Counter[str] = Counter()
    busy_until_ns = sorted_events[0].start_ns
    for event in sorted_events:
        durations[IDLE] += max(event.start_ns - busy_until_ns, 0)
        durations[categorize_kernel(event.name)] += max(event.end_ns - max(event.start_ns, busy_until_ns), 0)
        busy_until_ns = max(busy_until_ns, event.end_ns)
    return {category: duration / durations.total() for category, duration in durations.most_common()}


@contextmanager
def record_kernels() -> Iterator[list[KernelEvent]]:
    """Yield a list that, once the block ends, holds the GPU kernels that it ran."""
    events: list[KernelEvent] = []
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        yield events
    for event in profiler.profiler.kineto_results.events():
        if event.device_type() == DeviceType.CUDA:
            events.append(KernelEvent(event.start_ns(), event.end_ns(), event.name()))
