import pytest
import torch

from octavo.ops.formats import FORMATS, INT4
from octavo.quant.algorithms.weight_quantizer import WeightQuantizer, quantize_stacked_weights


@pytest.mark.parametrize(
    ("format_name", "max_error_ratio"), [("int8", 1.0), ("nvfp4", 0.9), ("int4", 0.9), ("mxfp4", 1.0)]
)
def test_scale_search_lowers_the_squared_error(format_name, max_error_ratio):
    weight = torch.randn(64, 4096, generator=torch.Generator().manual_seed(0))
    quantizer = WeightQuantizer(weight, FORMATS[format_name], weight.abs().max())
    minmax_error = (quantizer.fake_quantize() - weight).square().sum()
    quantizer.search_scales()
    assert (quantizer.fake_quantize() - weight).square().sum() < max_error_ratio * minmax_error


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("use_gptq", [False, True])
def test_stacked_weights_equal_separately_quantized_weights(format_name, use_gptq):
    torch.manual_seed(0)
    number_format = FORMATS[format_name]
    x = torch.randn(200, 32)
    hessian = x.T @ x if use_gptq else None
    weights = [torch.randn(8, 32), torch.randn(3, 32)]
    layers = [WeightQuantizer(weight, number_format, weight.abs().max()).expanded_qparams for weight in weights]

    packed_weights = quantize_stacked_weights(torch.cat(weights), layers, number_format, hessian)

    for packed, weight, layer in zip(packed_weights, weights, layers, strict=True):
        (expected,) = quantize_stacked_weights(weight, [layer], number_format, hessian)
        assert torch.equal(number_format.unpack(packed), number_format.unpack(expected))
        assert packed.untyped_storage().nbytes() == packed.nbytes  # safetensors rejects shared storage


def test_zero_points_bound_the_error_by_half_a_step_of_each_group_range():
    weight = torch.randn(16, 256, generator=torch.Generator().manual_seed(0)) + 1
    weight[0] = 0
    quantizer = WeightQuantizer(weight, INT4, weight.abs().max(), has_zero_point=True)
    (packed,) = quantize_stacked_weights(weight, [quantizer.expanded_qparams], INT4)
    dequantized = INT4.dequantize(packed, quantizer.scales, None, quantizer.zero_points)

    groups = weight.view(16, 2, 128)
    step = (groups.amax(2).clamp(min=0) - groups.amin(2).clamp(max=0)) / 15
    assert ((dequantized - weight).view(16, 2, 128).abs().amax(2) <= 0.5001 * step).all()
    assert torch.equal(dequantized, quantizer.fake_quantize())


def test_weighted_scale_search_lowers_the_error_of_important_columns():
    weight = torch.randn(64, 512, generator=torch.Generator().manual_seed(0))
    importance = torch.ones(512)
    importance[::32] = 100

    def compute_weighted_error(search_importance):
        quantizer = WeightQuantizer(weight, INT4, weight.abs().max(), has_zero_point=True)
        quantizer.search_scales(search_importance)
        return ((quantizer.fake_quantize() - weight).square() * importance).sum()

    assert compute_weighted_error(importance) < 0.7 * compute_weighted_error(1.0)
