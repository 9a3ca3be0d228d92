"""The typed views of `QParams`, their validation, and the weight transform."""

import pytest
import torch
from scipy.linalg import hadamard

from octavo.errors import InputError
from octavo.quant.qparams import AttentionQParams, LinearQParams, QParams, expand_to_query_heads
from octavo.quant.recipe import AttentionScheme, LinearScheme
from octavo.quant.transforms import transform_input


@pytest.fixture
def qparams():
    result = QParams()
    linear_scheme = LinearScheme(scale="static", smoothing=0.5, hadamard=16)
    linear = LinearQParams(
        linear_scheme,
        weight_scale=torch.ones(4, 1),
        input_smoothing=torch.linspace(0.5, 4, 32),
        input_scale=torch.ones(1, 1),
    )
    attention = AttentionQParams(
        AttentionScheme(query="static"),
        k_scale=torch.full((1, 8), 2.0),
        v_scale=torch.full((1, 8), 3.0),
        q_scale=torch.full((1, 2), 5.0),
    )
    result.set_layer("attn.q_proj", linear)
    result.set_layer("attn", attention)
    return result


def test_layers_are_stored_under_released_keys(qparams):
    assert set(qparams.tensors) == {
        "attn.q_proj.weight_scale",
        "attn.q_proj.input_smoothing",
        "attn.q_proj.input_scale",
        "attn.k_scale",
        "attn.v_scale",
        "attn.q_scale",
    }
    qparams.validate()
    linear = qparams.get_linear("attn.q_proj")
    assert linear.input_smoothing is qparams.tensors["attn.q_proj.input_smoothing"]
    assert linear.input_zero_point is None


def test_transform_weight_matches_scipy_hadamard_and_preserves_output(qparams):
    torch.manual_seed(0)
    layer = qparams.get_linear("attn.q_proj")
    weight = torch.randn(4, 32)
    x = torch.randn(5, 32)
    block = torch.tensor(hadamard(16), dtype=torch.float32) / 4
    transformed = layer.transform_weight(weight)
    torch.testing.assert_close(transformed, (weight * layer.input_smoothing) @ torch.block_diag(block, block))
    torch.testing.assert_close(transform_input(x, layer.input_smoothing, 16) @ transformed.T, x @ weight.T)


def test_with_kv_format_preserves_ranges(qparams):
    converted = qparams.with_kv_format("fp8").get_attention("attn")
    assert converted.scheme.format == "fp8"
    torch.testing.assert_close(converted.k_scale * 448, torch.full((1, 8), 2.0 * 127))
    torch.testing.assert_close(converted.v_scale * 448, torch.full((1, 8), 3.0 * 127))
    torch.testing.assert_close(converted.q_scale * 448**2, torch.full((1, 2), 5.0 * 127**2))
    assert qparams.attentions["attn"].format == "int8"


def test_float_kv_format_drops_attention_qparams(qparams):
    converted = qparams.with_kv_format("float")
    converted.validate()
    assert not converted.attentions
    with pytest.raises(InputError, match="calibrated with a float cache"):
        converted.with_kv_format("int8")


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        ("attn.k_scale", None, r"lack attn\.k_scale"),
        ("attn.k_smoothing", torch.ones(8), r"contain attn\.k_smoothing"),
        ("attn.v_scale", torch.zeros(1, 8), "zero, negative or non-finite"),
        ("attn.q_proj.weight_scale", torch.full((4, 1), torch.nan), "zero, negative or non-finite"),
        ("attn.q_proj.weight_scale", torch.ones(4, 1, dtype=torch.uint8), "expected torch.float32"),
    ],
)
def test_validate_names_invalid_tensor(key, tensor, message, qparams):
    if tensor is None:
        del qparams.tensors[key]
    else:
        qparams.tensors[key] = tensor
    with pytest.raises(InputError, match=message):
        qparams.validate()


def test_validate_weights_requires_dtypes_of_schemes(qparams):
    qweight = torch.zeros(4, 32, dtype=torch.int8)
    qparams.validate_weights({"attn.q_proj.weight": qweight, "norm.weight": torch.ones(4)})
    with pytest.raises(InputError, match=r"attn\.q_proj\.weight is missing, or is not stored as torch\.int8"):
        qparams.validate_weights({"attn.q_proj.weight": qweight.float()})
    with pytest.raises(InputError, match=r"other\.weight is stored as torch\.int8"):
        qparams.validate_weights({"attn.q_proj.weight": qweight, "other.weight": qweight})


def test_expand_to_query_heads_repeats_each_kv_head():
    expanded = expand_to_query_heads(torch.tensor([[1, 2, 3, 4]]), query_width=8, head_size=2)
    assert expanded.tolist() == [[1, 2, 1, 2, 3, 4, 3, 4]]
