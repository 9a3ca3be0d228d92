import gc
import weakref

import pytest
import torch

import octavo
from octavo import ops
from octavo.ops.step import Sample
from octavo.quant.calibration.block import LoadedBlock
from octavo.runtime.quantize import load_recipe, quantize_in_memory
from tests import tiny
from tests.quant.calibration.helpers import calibrate_in_memory, compute_kl_from_reference
from tests.support.oracles import compute_logits, compute_reference_logits

FOLDED = {"linear": {"smoothing": 0.6, "fold": True}, "head": {}}
FOLDED_AND_ROTATED = FOLDED | {"rotation": True}
BIASES = {"attention_bias": True, "mlp_bias": True}


@pytest.mark.parametrize(
    ("architecture", "config_overrides", "recipe", "folded_layer_count"),
    [
        (
            "llama",
            {"num_attention_heads": 8, "num_key_value_heads": 8, "tie_word_embeddings": True},
            FOLDED_AND_ROTATED,
            15,
        ),
        ("llama", {"num_attention_heads": 8, "num_key_value_heads": 2, **BIASES}, FOLDED_AND_ROTATED, 15),
        ("llama", {"num_attention_heads": 8, "num_key_value_heads": 1}, FOLDED_AND_ROTATED, 15),
        ("gptj", {}, FOLDED, 11),
        ("bert", {}, FOLDED, 2),
    ],
)
def test_folding_preserves_the_float_logits(architecture, config_overrides, recipe, folded_layer_count, tmp_path):
    reference = tiny.build_model(architecture, **config_overrides)
    prompts = tiny.sample_prompts(50, 90)
    checkpoint = tiny.save_checkpoint(reference, tmp_path / "float")
    octavo.calibrate(checkpoint, tmp_path / "out", calibration="sample", calibration_samples=4, recipe=recipe)

    folded = octavo.load(tmp_path / "out", qlevel=1, device="cpu")
    expected = compute_reference_logits(reference, prompts)
    assert (compute_logits(folded, prompts) - expected).abs().max() < 1e-4 * expected.abs().max()
    qparams = folded.artifact.qparams
    folded_names = [name for name in qparams.linears if qparams.get_linear(name).folded_smoothing is not None]
    assert len(folded_names) == folded_layer_count
    assert ops.transform not in {node.target for node in folded.graph.graph.nodes}
    assert compute_kl_from_reference(octavo.load(tmp_path / "out"), reference, prompts) < 0.002


def test_in_memory_and_on_disk_calibration_give_the_same_tensors(checkpoints, tmp_path):
    texts = ["The town has a mill and a bridge. " * 9, "A glacier forms where snow falls."]
    float_model = octavo.load(checkpoints["llama"], device="cpu")
    octavo.calibrate(float_model, tmp_path, calibration=texts, recipe="nvfp4")
    on_disk = octavo.load(tmp_path).artifact

    recipe = load_recipe(float_model.checkpoint.architecture, "nvfp4")
    in_memory = quantize_in_memory(float_model, recipe, [Sample(float_model.tokenize(text)) for text in texts]).artifact

    torch.testing.assert_close(dict(in_memory.weights), dict(on_disk.weights), rtol=0, atol=0)
    torch.testing.assert_close(dict(in_memory.qparams.tensors), dict(on_disk.qparams.tensors), rtol=0, atol=0)


@pytest.mark.parametrize("recipe_name", ["best", "static", "nvfp4"])
def test_block_weights_are_freed_before_the_next_block_is_loaded(recipe_name, checkpoints, tmp_path, monkeypatch):
    weight_references = []
    load_block = LoadedBlock.__init__

    def load_and_track_block(block, *arguments):
        assert all(reference() is None for reference in weight_references)
        load_block(block, *arguments)
        weight_references.extend(weakref.ref(weight) for weight in block.weights.values() if weight.ndim == 2)

    monkeypatch.setattr(LoadedBlock, "__init__", load_and_track_block)
    gc.disable()  # the cycle collector must not be needed
    try:
        octavo.calibrate(checkpoints["llama"], tmp_path, calibration=["The town has a mill."], recipe=recipe_name)
    finally:
        gc.enable()
    assert len(weight_references) == 16


def test_calibration_without_tokens_raises_input_error():
    with pytest.raises(octavo.InputError, match="no scale can be observed"):
        calibrate_in_memory(tiny.build_model("llama"), {}, [])
