import pytest
import torch

from octavo.ops.formats import FORMATS, INT4
from octavo.quant.algorithms.gptq import run_gptq
from octavo.quant.algorithms.weight_quantizer import WeightQuantizer


def list_representable_values(format_name):
    """Return the format's element values, from its specification and independent of Octavo's rounding."""
    if format_name == "int8":
        return torch.arange(-128, 128).double()
    if format_name == "int4":
        return torch.arange(-8, 8).double()
    if format_name in ("nvfp4", "mxfp4"):
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).double()
        return torch.cat([-magnitudes, magnitudes])
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).double()
    return values[values.isfinite()]


def run_reference_gptq(weight, scale, hessian, representable_values, zero_point=None):
    """GPTQ as the paper derives it, in float64: one OBQ update and one inverse-Hessian update per column."""
    weight = weight.double()
    hessian = hessian.double()
    order = hessian.diagonal().argsort(stable=True).flip(0)  # activation ordering
    inverse = torch.linalg.inv(hessian + 0.01 * hessian.diagonal().mean() * torch.eye(len(hessian)))
    quantized = torch.empty_like(weight)
    for column in order:
        offset = 0 if zero_point is None else zero_point[:, column]
        distances = ((weight[:, column] / scale[:, column] + offset)[:, None] - representable_values).abs()
        quantized[:, column] = representable_values[distances.argmin(1)] - offset
        error = weight[:, column] - quantized[:, column] * scale[:, column]
        weight -= torch.outer(error / inverse[column, column], inverse[column])
        inverse -= torch.outer(inverse[:, column], inverse[column]) / inverse[column, column]
    return quantized


@pytest.fixture(scope="module")
def inputs_and_weight():
    """Correlated inputs with a dead and a duplicate column. The 300 columns span three of GPTQ's blocks."""
    torch.manual_seed(0)
    x = torch.randn(2000, 60) @ torch.randn(60, 300) + torch.randn(2000, 300)
    x[:, 7] = 0
    x[:, 200] = x[:, 8]
    return x, torch.randn(40, 300)


@pytest.mark.parametrize("format_name", FORMATS)
def test_gptq_matches_inverse_hessian_reference(format_name, inputs_and_weight):
    x, weight = inputs_and_weight
    scale = WeightQuantizer(weight, FORMATS[format_name], weight.abs().max()).expanded_qparams.scale
    actual = run_gptq(weight, scale, x.T @ x, FORMATS[format_name])
    expected = run_reference_gptq(weight, scale, x.T @ x, list_representable_values(format_name))
    # float32 can round a near tie the other way, which changes the rest of that row. A wrong update changes every row.
    assert (actual == expected).all(1).sum() >= 0.85 * len(weight)


def test_gptq_with_zero_points_matches_inverse_hessian_reference(inputs_and_weight):
    x, weight = inputs_and_weight
    weight = weight + 1.5
    scale, zero_point = WeightQuantizer(weight, INT4, weight.abs().max(), has_zero_point=True).expanded_qparams
    actual = run_gptq(weight, scale, x.T @ x, INT4, zero_point)
    expected = run_reference_gptq(weight, scale, x.T @ x, list_representable_values("int4"), zero_point)
    assert (actual == expected).all(1).sum() >= 0.85 * len(weight)


@pytest.mark.parametrize("format_name", FORMATS)
def test_gptq_has_lower_output_error_than_round_to_nearest(format_name, inputs_and_weight):
    x, weight = inputs_and_weight
    quantizer = WeightQuantizer(weight, FORMATS[format_name], weight.abs().max())
    dequantized = (
        run_gptq(weight, quantizer.expanded_qparams.scale, x.T @ x, FORMATS[format_name])
        * quantizer.expanded_qparams.scale
    )
    assert (x @ (dequantized - weight).T).norm() < 0.6 * (x @ (quantizer.fake_quantize() - weight).T).norm()


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("diagonal", [1.0, 0.0])
def test_gptq_rounds_to_nearest_with_uncorrelated_inputs(format_name, diagonal, inputs_and_weight):
    _, weight = inputs_and_weight
    quantizer = WeightQuantizer(weight, FORMATS[format_name], weight.abs().max())
    quantized = run_gptq(weight, quantizer.expanded_qparams.scale, diagonal * torch.eye(300), FORMATS[format_name])
    assert torch.equal(quantized * quantizer.expanded_qparams.scale, quantizer.fake_quantize())
