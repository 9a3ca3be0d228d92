import pytest

from octavo.ops.triton import flash_attention, gemm, gemm_w4a16_kernels, norm_quantize, rope_kv_cache
from octavo.perf.profiler import KernelEvent, categorize_kernel, compute_time_fractions


@pytest.mark.parametrize(
    ("kernel", "released_category"),
    [
        (gemm.gemm_kernel, "products"),
        (gemm_w4a16_kernels.gemv_w4a16_kernel, "products"),
        (gemm_w4a16_kernels.gemm_w4a16_kernel, "products"),
        (gemm_w4a16_kernels.dequantize_int4_kernel, "products"),
        (flash_attention.flash_attention_kernel, "attention"),
        (flash_attention.merge_splits_kernel, "attention"),
        (norm_quantize.norm_quantize_kernel, "norms and rounding"),
        (rope_kv_cache.rope_kv_cache_kernel, "norms and rounding"),
    ],
)
def test_kernel_name_maps_to_its_category(kernel, released_category):
    assert categorize_kernel(kernel.fn.__name__) == released_category


def test_overlap_counts_for_earlier_kernel_and_gaps_count_as_idle():
    events = [
        KernelEvent(start_ns=190, end_ns=200, name="void at::native::argmax"),
        KernelEvent(start_ns=100, end_ns=150, name="gemm_kernel"),
        KernelEvent(start_ns=110, end_ns=120, name="norm_quantize_kernel"),
        KernelEvent(start_ns=140, end_ns=170, name="flash_attention_kernel"),
    ]
    expected = {"products": 0.5, "attention": 0.2, "idle": 0.2, "other": 0.1, "norms and rounding": 0}
    assert compute_time_fractions(events) == pytest.approx(expected)


def test_profile_without_kernels_has_no_fractions():
    assert compute_time_fractions([]) == {}
