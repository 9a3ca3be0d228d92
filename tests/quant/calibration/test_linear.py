import pytest
import scipy.linalg
import torch

import octavo
from tests import tiny
from tests.quant.calibration.helpers import PROMPTS, calibrate_in_memory
from tests.support.oracles import compute_reference_logits


def test_smoothing_and_input_range_match_float64_statistics_from_transformers():
    reference = tiny.build_model("gptj")
    block = reference.transformer.h[1]
    inputs = []
    block.mlp.fc_in.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0][0]))
    compute_reference_logits(reference, PROMPTS)
    x = torch.cat(inputs).double()
    consumers = (block.attn.q_proj, block.attn.k_proj, block.attn.v_proj, block.mlp.fc_in)
    weight = torch.cat([layer.weight.detach() for layer in consumers])
    smoothing = x.abs().amax(0) ** 0.7 / weight.abs().amax(0) ** 0.3
    transformed = (x / smoothing).view(-1, 64) @ torch.tensor(scipy.linalg.hadamard(64) / 8)
    scale = (transformed.max() - transformed.min()) / 255

    recipe = {"linear": {"scale": "static", "smoothing": 0.7, "hadamard": 64, "zero_point": True}}
    qparams = calibrate_in_memory(reference, recipe).artifact.qparams

    for name in ("transformer.h.1.attn.k_proj", "transformer.h.1.mlp.fc_in"):
        layer = qparams.get_linear(name)
        assert torch.allclose(layer.input_smoothing.double(), smoothing, rtol=1e-4)
        assert layer.input_scale.item() == pytest.approx(scale.item(), rel=1e-4)
        assert layer.input_zero_point.item() == round(-128 - (transformed.min() / scale).item())


@pytest.mark.parametrize(
    ("weight_name", "value", "scheme", "message"),
    [
        ("1.mlp.up_proj.weight", 0.0, {"scale": "static"}, "layers.1.mlp.down_proj.input_scale would be zero"),
        ("0.self_attn.v_proj.weight", 0.0, {"scale": "static"}, "would be zero"),
        ("0.self_attn.v_proj.weight", 0.0, {}, "layers.0.self_attn.v_scale would be zero"),
        ("1.mlp.up_proj.weight", torch.nan, {"scale": "static"}, "layers.1.mlp.up_proj.weight is not finite"),
        ("1.mlp.up_proj.weight", 3e38, {"scale": "static"}, "layers.1.mlp.down_proj.input_scale is not finite"),
        ("1.mlp.up_proj.weight", 1e30, {"rounding": "gptq"}, "input of model.layers.1.mlp.down_proj contains NaN"),
    ],
)
def test_zero_or_non_finite_statistics_raise_input_error(weight_name, value, scheme, message):
    reference = tiny.build_model("llama")
    reference.model.layers.get_parameter(weight_name).data.fill_(value)
    with pytest.raises(octavo.InputError, match=message):
        calibrate_in_memory(reference, {"linear": scheme}, PROMPTS[:1])


@pytest.mark.parametrize(
    ("statistic", "reduce"),
    [("rms", lambda x: x.square().mean(0).sqrt()), ("mean", lambda x: x.abs().mean(0))],
)
def test_smoothing_statistic_matches_float64_statistics_from_transformers(statistic, reduce):
    reference = tiny.build_model("llama")
    mlp = reference.model.layers[1].mlp
    inputs = []
    mlp.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0][0]))
    compute_reference_logits(reference, PROMPTS[:2])
    weight = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]).detach()
    expected = (reduce(torch.cat(inputs).double()) / reduce(weight)).sqrt()

    recipe = {"linear": {"smoothing": 0.5, "smoothing_statistic": statistic}}
    qparams = calibrate_in_memory(reference, recipe, PROMPTS[:2]).artifact.qparams

    assert torch.allclose(
        qparams.get_linear("model.layers.1.mlp.up_proj").input_smoothing.double(), expected, rtol=1e-4
    )
