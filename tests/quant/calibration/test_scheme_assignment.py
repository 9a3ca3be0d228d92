import pytest

import octavo
from octavo.quant.calibration.scheme_assignment import assign_schemes
from octavo.quant.graph.tracing import trace
from octavo.quant.recipe import Recipe
from tests import tiny
from tests.quant.calibration.helpers import PROMPTS, calibrate_in_memory, compute_kl_from_reference
from tests.support.oracles import compute_logits, compute_reference_logits


def assign_llama_schemes(recipe, **config_overrides):
    checkpoint = octavo.load(tiny.build_model("llama", **config_overrides)).checkpoint
    return assign_schemes(trace(checkpoint.model), Recipe.parse(recipe))


def test_layers_are_selected_by_positive_and_negative_block_index():
    schemes = assign_llama_schemes({"layers": {0: {"format": "float"}, -1: {"format": "fp8"}}}, num_hidden_layers=12)
    formats = {int(name.split(".")[2]): scheme.format for name, scheme in schemes.linears.items()}
    assert formats == dict.fromkeys(range(1, 11), "int8") | {11: "fp8"}


def test_hadamard_size_shrinks_to_divide_the_width():
    schemes = assign_llama_schemes({"linear": {"hadamard": 128}}, intermediate_size=96)
    assert schemes.linears["model.layers.0.mlp.up_proj"].hadamard == 128
    assert schemes.linears["model.layers.0.mlp.down_proj"].hadamard == 32


def test_nvfp4_with_odd_width_raises_input_error():
    with pytest.raises(octavo.InputError, match=r"multiple of 2, but model\.layers\.0\.mlp\.down_proj has 51"):
        assign_llama_schemes({"linear": {"format": "nvfp4"}}, intermediate_size=51)


def test_rotations_are_dropped_for_widths_that_no_hadamard_size_divides():
    reference = tiny.build_model("llama", hidden_size=40, intermediate_size=50, num_attention_heads=4)
    recipe = {"linear": {"smoothing": 0.5, "hadamard": 64}, "attention": {"scale": "rotated"}, "head": {}}
    model = calibrate_in_memory(reference, recipe)
    assert {scheme.hadamard for scheme in model.artifact.qparams.linears.values()} == {0}
    assert {scheme.scale for scheme in model.artifact.qparams.attentions.values()} == {"balanced"}
    assert compute_kl_from_reference(model, reference, PROMPTS) < 1e-3


@pytest.mark.parametrize(
    ("variant", "checkpoint_activation", "expected_activation"),
    [("tanh", "gelu", "gelu_pytorch_tanh"), ("erf", "gelu_new", "gelu")],
)
def test_recipe_overrides_the_gelu_variant(variant, checkpoint_activation, expected_activation):
    prompts = tiny.sample_prompts(60)
    recipe = {"linear": {"format": "float"}, "attention": {"format": "float"}, "gelu": variant}
    model = calibrate_in_memory(tiny.build_model("bert", hidden_act=checkpoint_activation), recipe, prompts)
    actual = compute_logits(model, prompts)

    def compute_error(activation):
        return (actual - compute_reference_logits(tiny.build_model("bert", hidden_act=activation), prompts)).abs().max()

    assert compute_error(expected_activation) < compute_error(checkpoint_activation) / 10
