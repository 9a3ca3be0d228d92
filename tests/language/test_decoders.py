"""Qwen2, Qwen3, Mistral and the RoPE scaling types, against transformers."""

import copy

import pytest
import torch

import octavo
from tests import tiny
from tests.support.checkpoints import update_json
from tests.support.oracles import assert_same_logits, compute_kl, compute_logits, generate_reference_tokens

WINDOW = 24
ORIGINAL_LENGTH = 48
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": WINDOW}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": ORIGINAL_LENGTH}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0}
# Generation crosses the window after the first prompt, and the original length after the second.
PROMPTS = tiny.sample_prompts(WINDOW - 4, ORIGINAL_LENGTH - 4, 2 * ORIGINAL_LENGTH)
NEW_TOKENS = {"max_new_tokens": 8, "min_new_tokens": 8}


def scale_rope(parameters):
    return {"max_position_embeddings": ORIGINAL_LENGTH, "rope_parameters": {"rope_theta": 100.0, **parameters}}


VARIANTS = {
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "sliding_window": WINDOW}),
    "qwen2-upper-layer-window": ("qwen2", {**QWEN_WINDOW, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 48, "attention_bias": True}),
    "qwen3-layer-types": ("qwen3", {**QWEN_WINDOW, "layer_types": ["sliding_attention", "full_attention"]}),
    "mistral": ("mistral", {"sliding_window": WINDOW}),
    "mistral-no-window": ("mistral", {"sliding_window": None, "head_dim": 16}),
    "linear": ("llama", scale_rope({"rope_type": "linear", "factor": 4.0})),
    "dynamic": ("llama", scale_rope(DYNAMIC)),
    "yarn": ("qwen2", scale_rope(YARN)),
    "yarn-mscale": ("llama", scale_rope(YARN | {"mscale": 0.7, "mscale_all_dim": 1.3, "truncate": False})),
    "yarn-betas": ("llama", scale_rope(YARN | {"attention_factor": 1.5, "beta_fast": 4, "beta_slow": 2})),
}
# Together, these have every feature that Llama lacks.
QUANTIZED_VARIANTS = {
    "qwen2": {**QWEN_WINDOW, "max_window_layers": 1, **scale_rope(YARN)},
    "qwen3": {"head_dim": 32, **scale_rope(DYNAMIC)},
    "mistral": {"sliding_window": WINDOW},
}


def load_float_model(reference):
    return octavo.load(reference, dtype="float32", tokenizer=tiny.build_tokenizer(True))


def generate_tokens(model, **options):
    return [output["tokens"] for output in model.generate(PROMPTS, **NEW_TOKENS, **options)["outputs"]]


@pytest.mark.parametrize(("architecture", "config_overrides"), VARIANTS.values(), ids=VARIANTS)
def test_float_logits_and_greedy_tokens_match_transformers(architecture, config_overrides):
    reference = tiny.build_model(architecture, **copy.deepcopy(config_overrides))
    model = load_float_model(reference)
    # A copy for each call, because transformers keeps the dynamic frequencies of the longest sequence so far.
    for prompt in PROMPTS:
        assert_same_logits(model, copy.deepcopy(reference), [prompt])
    expected = [generate_reference_tokens(copy.deepcopy(reference), prompt, **NEW_TOKENS) for prompt in PROMPTS]
    assert generate_tokens(model) == expected
    assert generate_tokens(model, cache="preallocated", step_tokens=32) == expected


def test_beam_search_past_sliding_window_matches_transformers():
    reference = tiny.build_model("mistral", sliding_window=WINDOW)
    expected = [generate_reference_tokens(reference, prompt, beams=3, **NEW_TOKENS) for prompt in PROMPTS]
    assert generate_tokens(load_float_model(reference), beams=3) == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"layer_types": ["sliding_attention"] * 2}, "sliding_window is null or disabled"),
        ({"use_sliding_window": True, "sliding_window": 0}, "sliding_window"),
        ({"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4}}, "factor"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": -2.0}}, "factor"),
    ],
)
def test_inconsistent_config_raises_input_error(values, message, tmp_path):
    tiny.build_model("qwen2").config.save_pretrained(tmp_path)
    update_json(tmp_path / "config.json", **values)
    with pytest.raises(octavo.InputError, match=message):
        octavo.load(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "recipe"), [("qwen2", "folded"), ("qwen3", "default"), ("mistral", "best")])
def test_qlevels_caches_and_export_agree(architecture, recipe, tmp_path):
    reference = tiny.build_model(architecture, **copy.deepcopy(QUANTIZED_VARIANTS[architecture]))
    checkpoint = tiny.save_checkpoint(reference, tmp_path / "float")
    artifact = tmp_path / "artifact"
    octavo.calibrate(checkpoint, artifact, calibration="sample", calibration_samples=4, recipe=recipe)
    assert_same_logits(octavo.load(artifact, qlevel=1, dtype="float32"), reference, PROMPTS[-1:], tolerance=1e-3)
    float_logits = compute_logits(octavo.load(checkpoint), PROMPTS)
    for qlevel in (2, 3, 4):
        model = octavo.load(artifact, qlevel=qlevel)
        assert 0 < compute_kl(float_logits, compute_logits(model, PROMPTS), causal=True) < 0.005
    assert generate_tokens(model, cache="preallocated") == generate_tokens(model)

    octavo.export(artifact, tmp_path / "program")
    program_logits = compute_logits(octavo.load(tmp_path / "program"), PROMPTS)
    torch.testing.assert_close(program_logits, compute_logits(model, PROMPTS))
