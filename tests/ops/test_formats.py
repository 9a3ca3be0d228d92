"""The number formats against torchao and compressed-tensors, bit for bit."""

import pytest
import torch
import torch.nn.functional as F
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme, quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from torchao.float8.float8_utils import to_fp8_saturated
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

from octavo import InputError, ops
from octavo.ops.formats import FORMATS, FP8_BLOCK, INT4, INT8, NVFP4, require_finite

E4M3_DTYPE = torch.float8_e4m3fn

# These include every value and tie of the narrow formats, both zeros, and values that saturate or underflow.
ALL_BFLOAT16_BITS = torch.arange(-(2**15), 2**15).short()
ALL_FINITE_BFLOAT16 = ALL_BFLOAT16_BITS.view(torch.bfloat16).float().nan_to_num(0, 0, 0).view(-1, 128)


def create_matrices():
    noise = torch.randn(256, 128, generator=torch.Generator().manual_seed(0))
    ties = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.25, -0.75, -1.25, -1.75, -2.5, -3.5, -5, -0.0])
    boundary_amax = torch.tensor([1, 1.7499999, 1.75, 1.75001, 1.9375, 448, 449, 0]).repeat(32)[:, None]
    return {
        "normal": noise,
        "wide_range": noise * torch.logspace(-12, 4, 256)[:, None],
        "e2m1_ties": ties.repeat(256, 8),
        "scale_boundaries": noise.clamp(-1, 1) * boundary_amax,
        "moderate_bfloat16": torch.where(ALL_FINITE_BFLOAT16.abs().log2().abs() < 40, ALL_FINITE_BFLOAT16, 0),
    }


MATRICES = create_matrices()


def view_bits(x):
    return x.view(torch.uint8)


def test_quantize_rounds_half_to_even_and_saturates():
    x = torch.tensor([[0.5, 1.5, 2.5, -0.5, -1.5, 300.0, -300.0]])
    scale = torch.ones(1, 1)
    assert ops.quantize(x, scale, 0, torch.int8).tolist() == [[0, 2, 2, 0, -2, 127, -128]]
    assert ops.quantize(x, scale, 3, torch.int8).tolist() == [[3, 5, 5, 3, 1, 127, -128]]
    assert ops.quantize(2 * x, scale, 0, E4M3_DTYPE).float().tolist() == [[1, 3, 5, -1, -3, 448, -448]]


@pytest.mark.parametrize("scale", [1.0, 2.0**-7, 0.37])
def test_fp8_matches_torchao(scale):
    scale = torch.tensor([[scale]])
    actual = ops.quantize(ALL_FINITE_BFLOAT16, scale, 0, E4M3_DTYPE)
    expected = to_fp8_saturated(ALL_FINITE_BFLOAT16 * (1 / scale), E4M3_DTYPE)
    assert torch.equal(view_bits(actual), view_bits(expected))


@pytest.mark.parametrize("x", [*MATRICES.values(), ALL_FINITE_BFLOAT16], ids=[*MATRICES, "all_bfloat16"])
def test_mxfp8_matches_torchao_in_rceil_mode(x):
    x_q, scales = ops.quantize_blocks(x, None, "mxfp8")
    expected_scales, expected_q = to_mx(x, E4M3_DTYPE, 32, ScaleCalculationMode.RCEIL)
    assert torch.equal(scales, view_bits(expected_scales))

    mask = (scales > 0).repeat_interleave(32, 1)  # torchao does not divide by the minimum scale
    assert torch.equal(view_bits(x_q)[mask], view_bits(expected_q)[mask])
    actual = ops.dequantize_blocks(x_q, scales, None, 32, torch.float32)
    expected = to_dtype(expected_q, expected_scales, E4M3_DTYPE, 32, torch.float32)
    assert torch.equal(actual[mask], expected[mask])


@pytest.mark.parametrize("matrix_name", ["normal", "wide_range", "e2m1_ties"])
def test_mxfp4_matches_torchao_in_rceil_mode(matrix_name):
    x = MATRICES[matrix_name]
    x_q, scales = ops.quantize_blocks(x, None, "mxfp4")
    expected_scales, expected_q = to_mx(x, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.RCEIL)
    expected = to_dtype(expected_q, expected_scales, torch.float4_e2m1fn_x2, 32, torch.float32)
    assert torch.equal(scales, view_bits(expected_scales))
    assert torch.equal(ops.dequantize_blocks(x_q, scales, None, 32, torch.float32), expected)


def test_asymmetric_int4_matches_compressed_tensors():
    x = MATRICES["normal"]
    minimum, maximum = x.aminmax(dim=1, keepdim=True)
    arguments = QuantizationArgs(num_bits=4, symmetric=False, strategy="group", group_size=128)
    expected_scales, expected_zero_points = calculate_qparams(minimum, maximum, arguments)
    expected_q = quantize(x, expected_scales, expected_zero_points, arguments, dtype=torch.int8)

    scales, zero_points = INT4.compute_asymmetric_qparams(minimum, maximum)
    packed = INT4.pack(x / scales, zero_points)
    assert torch.equal(packed, pack_to_int32(expected_q, num_bits=4))
    expected = (expected_q - expected_zero_points) * expected_scales
    assert torch.equal(INT4.dequantize(packed, scales, zero_points=zero_points), expected)
    assert torch.equal(ops.dequantize_blocks(packed, scales, None, 128, torch.float32, zero_points), expected)


def test_mxfp8_scale_rounds_up_one_ulp_above_qmax():
    """torchao's logarithm has too few bits to detect this case, so it saturates instead."""
    qmax = torch.tensor(448.0)
    x = torch.stack([qmax, qmax.nextafter(2 * qmax)])[:, None]
    _, scales = ops.quantize_blocks(x, None, "mxfp8")
    assert scales.tolist() == [[127], [128]]


@pytest.mark.parametrize("matrix_name", MATRICES)
@pytest.mark.parametrize("calibrated_fraction", [1.0, 0.3])
def test_nvfp4_matches_compressed_tensors(matrix_name, calibrated_fraction):
    """An input may exceed the range for which its global scale was calibrated."""
    x = MATRICES[matrix_name]
    amax = x.abs().max() * calibrated_fraction
    groups = x.unflatten(1, (-1, 16))
    arguments = preset_name_to_scheme("NVFP4", []).weights
    expected_global_scale = generate_gparam(-amax, amax)
    expected_scales, zero_points = calculate_qparams(groups.amin(2), groups.amax(2), arguments, expected_global_scale)
    expected_values = quantize(x, expected_scales, zero_points, arguments, global_scale=expected_global_scale)

    global_scale = NVFP4.compute_global_scale(amax)
    x_q, scales = ops.quantize_blocks(x, global_scale, "nvfp4")
    assert torch.equal(global_scale, expected_global_scale)
    assert torch.equal(scales.float(), expected_scales.float())
    assert torch.equal(x_q, pack_fp4_to_uint8(expected_values))


@pytest.mark.parametrize("matrix_name", ["normal", "wide_range", "e2m1_ties"])
def test_fp8_block_matches_compressed_tensors(matrix_name):
    x = MATRICES[matrix_name]
    blocks = x.view(2, 1, -1)
    arguments = preset_name_to_scheme("FP8_BLOCK", []).weights
    expected_scales, _ = calculate_qparams(blocks.amin(2), blocks.amax(2), arguments)
    expected_q = quantize(x, expected_scales, None, arguments, dtype=E4M3_DTYPE)

    scales = FP8_BLOCK.compute_group_scales(FP8_BLOCK.compute_group_amax(x))
    x_q = FP8_BLOCK.pack(x / FP8_BLOCK.expand_scales(scales, None, x.shape))
    assert torch.equal(scales, expected_scales)
    assert torch.equal(view_bits(x_q), view_bits(expected_q))


def test_asymmetric_int8_qparams_match_compressed_tensors():
    minimum = torch.tensor([-3.0, -0.17, 0.0, -5.0])
    maximum = torch.tensor([1.0, 9.3, 2.0, 0.0])
    expected_scale, expected_zero_point = calculate_qparams(minimum, maximum, QuantizationArgs(symmetric=False))
    scale, zero_point = INT8.compute_asymmetric_qparams(minimum, maximum)
    assert torch.equal(scale, expected_scale)
    assert torch.equal(zero_point, expected_zero_point)


def test_every_nvfp4_byte_unpacks_to_specified_values():
    e2m1_values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    values = NVFP4.unpack(torch.arange(256, dtype=torch.uint8)[:, None])
    assert torch.equal(values, torch.cartesian_prod(e2m1_values, e2m1_values).flip(1))
    assert torch.equal(NVFP4.unpack(NVFP4.pack(values)), values)


@pytest.mark.parametrize("format_name", FORMATS)
def test_pack_agrees_with_round_and_declared_layout(format_name):
    number_format = FORMATS[format_name]
    x = ALL_FINITE_BFLOAT16.clone()
    packed = number_format.pack(x)
    assert torch.equal(x, ALL_FINITE_BFLOAT16)
    assert packed.dtype == number_format.storage_dtype
    assert packed.shape == number_format.get_packed_shape(x.shape)
    assert packed.nbytes == x.numel() * number_format.bytes_per_element
    assert number_format.get_unpacked_shape(packed.shape) == x.shape

    values = number_format.unpack(packed)
    assert torch.equal(values, number_format.round(x))
    assert values.min() == number_format.qmin
    assert values.max() == number_format.qmax


@pytest.mark.parametrize("format_name", FORMATS)
def test_weight_round_trip_has_error_bounded_by_element_precision(format_name):
    number_format = FORMATS[format_name]
    x = torch.randn(130, 200, generator=torch.Generator().manual_seed(0))
    global_scale = number_format.compute_global_scale(x.abs().max())
    scales = number_format.compute_group_scales(number_format.compute_group_amax(x), global_scale)
    assert scales.shape == number_format.get_scale_shape(x.shape)
    assert scales.dtype == number_format.scale_dtype
    assert number_format.scale_type.is_valid(scales)

    packed = number_format.pack(x / number_format.expand_scales(scales, global_scale, x.shape))
    restored = number_format.dequantize(packed, scales, global_scale)
    max_relative_error = {"int8": 0.01, "int4": 0.13, "e4m3": 0.03, "e2m1": 0.13}[number_format.element.name]
    assert (restored - x).norm() < max_relative_error * x.norm()


@pytest.mark.parametrize("format_name", ["fp8-block", "mxfp8", "nvfp4"])
def test_partial_last_group_quantizes_like_zero_padded_group(format_name):
    x = torch.randn(5, 200, generator=torch.Generator().manual_seed(0))
    global_scale = torch.tensor([500.0]) if FORMATS[format_name].has_global_scale else None
    outputs = ops.quantize_blocks(x, global_scale, format_name)
    padded_outputs = ops.quantize_blocks(F.pad(x, (0, 56)), global_scale, format_name)
    for output, padded_output in zip(outputs, padded_outputs):
        assert torch.equal(output.float(), padded_output[:, : output.shape[1]].float())


@pytest.mark.parametrize(
    ("dtype", "value"), [(torch.float32, torch.inf), (torch.bfloat16, torch.nan), (E4M3_DTYPE, -torch.nan)]
)
def test_require_finite_raises_input_error_with_tensor_name(dtype, value):
    require_finite("fc.weight", torch.tensor([-448.0, 448.0]).to(dtype))
    with pytest.raises(InputError, match=r"fc\.weight is not finite"):
        require_finite("fc.weight", torch.tensor([1.0, value]).to(dtype))
