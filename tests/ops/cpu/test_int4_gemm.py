"""`linear_w4a16`, its reference implementation and its CPU kernel, against float64."""

import pytest
import torch
import torch.nn.functional as F

from octavo import ops
from octavo.ops.cpu import int4_gemm
from octavo.ops.cpu.int8_gemm import has_avx2
from octavo.ops.registry import REFERENCE_IMPLEMENTATIONS, get_dispatcher

BFLOAT16_RELATIVE_ERROR = 0.01
FLOAT32_RELATIVE_ERROR = 1e-6


def create_case(num_rows, out_features, in_features, group_size, has_zero_points):
    """Return the operator's arguments, and the float64 result of its GEMM and bias."""
    torch.manual_seed(0)
    values = torch.randint(16, (out_features, in_features))
    group_indices = torch.arange(in_features) // group_size
    scales = (0.5 + torch.rand(out_features, group_indices[-1] + 1)) / 50
    zero_points = torch.randint(16, scales.shape) if has_zero_points else torch.full(scales.shape, 8)
    arguments = {
        "x": torch.randn(num_rows, in_features),
        "weight": (values[:, 0::2] + 16 * values[:, 1::2]).byte(),
        "scales": scales,
        "zero_points": zero_points.byte() if has_zero_points else None,
        "group_size": group_size,
        "bias": torch.randn(out_features),
    }
    weight = (values - zero_points[:, group_indices]) * scales.double()[:, group_indices]
    return arguments, arguments["x"].double() @ weight.T + arguments["bias"]


def compute_relative_error(actual, expected):
    return (actual - expected).norm() / expected.norm()


@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize(
    ("out_features", "in_features", "group_size"),
    [(16, 64, 32), (80, 576, 64), (208, 576, 128), (48, 96, 128), (2, 128, 64), (32, 72, 32)],
)
@pytest.mark.parametrize("num_rows", [1, 7, int4_gemm.MAX_NATIVE_ROWS + 1])
def test_linear_matches_float64(num_rows, out_features, in_features, group_size, has_zero_points, monkeypatch):
    monkeypatch.setattr(int4_gemm, "DEQUANTIZED_BLOCK_ELEMENTS", 10_000)
    arguments, expected = create_case(num_rows, out_features, in_features, group_size, has_zero_points)
    reference_output = REFERENCE_IMPLEMENTATIONS[ops.linear_w4a16](**arguments)
    assert compute_relative_error(reference_output, expected) < FLOAT32_RELATIVE_ERROR
    tolerance = BFLOAT16_RELATIVE_ERROR if num_rows <= int4_gemm.MAX_NATIVE_ROWS else FLOAT32_RELATIVE_ERROR
    assert compute_relative_error(ops.linear_w4a16(**arguments), expected) < tolerance


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("num_rows", [3, 40])
def test_fused_epilogue_matches_float64(num_rows, dtype):
    arguments, gemm_output = create_case(num_rows, 64, 128, group_size=64, has_zero_points=True)
    residual = torch.randn(num_rows, 32).to(dtype)
    expected = F.silu(gemm_output[:, 0::2]) * gemm_output[:, 1::2] + residual
    arguments |= {"x": arguments["x"].to(dtype), "activation": "silu", "gated": True, "residual": residual}
    actual = ops.linear_w4a16(**arguments)
    assert actual.dtype == dtype
    assert compute_relative_error(actual, expected) < BFLOAT16_RELATIVE_ERROR


def test_empty_input_gives_empty_output():
    arguments, _ = create_case(0, 16, 64, group_size=32, has_zero_points=False)
    assert ops.linear_w4a16(**arguments).shape == (0, 16)


@pytest.mark.skipif(not has_avx2(), reason="the kernel needs AVX2")
def test_prepacked_weight_follows_modified_and_replaced_scales():
    arguments, _ = create_case(1, 16, 576, group_size=128, has_zero_points=True)
    arguments["bias"] = None
    assert get_dispatcher(ops.linear_w4a16).select_implementation("cpu", **arguments) is int4_gemm.compute_int4_linear
    output = ops.linear_w4a16(**arguments)
    arguments["scales"] *= 2
    assert torch.equal(ops.linear_w4a16(**arguments), 2 * output)
    assert torch.equal(ops.linear_w4a16(**arguments | {"scales": 2 * arguments["scales"]}), 4 * output)
