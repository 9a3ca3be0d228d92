"""The `mix` command, checked by calibrating the recipes that it writes."""

import re

import pytest
import torch

import octavo
from tests import tiny
from tests.support.files import limit_file_size
from tests.support.outliers import OUTLIER_LAYER, calibrate_outlier_model

CALIBRATION = {"calibration": "sample", "calibration_samples": 2}


@pytest.fixture(scope="module")
def outlier_model(tmp_path_factory):
    return calibrate_outlier_model(tmp_path_factory.mktemp("outlier"))


def measure_kl(artifact, float_model):
    return octavo.perplexity(artifact, "sample", against=float_model, windows=2, dtype="float32")["kl"]


def get_megabytes(artifact):
    return octavo.load(artifact).artifact.nbytes / 1e6


@pytest.mark.slow
def test_kl_budget_keeps_only_outlier_layer_in_float(outlier_model, tmp_path):
    float_model, artifact = outlier_model
    budget = measure_kl(artifact, float_model) / 10
    result = octavo.mix(artifact, tmp_path / "mixed.yaml", kl=budget)
    assert result["kept_in_float"] == [OUTLIER_LAYER]
    assert result["kl"] <= budget < result["kl_before"]
    octavo.calibrate(float_model, tmp_path / "mixed", calibration="sample", recipe=tmp_path / "mixed.yaml")
    assert measure_kl(tmp_path / "mixed", float_model) < budget
    assert get_megabytes(tmp_path / "mixed") == result["megabytes"]


def test_size_budget_is_met(outlier_model, tmp_path):
    _, artifact = outlier_model
    budget = get_megabytes(artifact) + 0.2
    result = octavo.mix(artifact, tmp_path / "mixed.yaml", megabytes=budget, data=["The town council met. " * 20])
    assert OUTLIER_LAYER in result["kept_in_float"]
    assert budget - 0.05 < result["megabytes"] <= budget
    assert result["data"]
    assert result["template"] == "none"


@pytest.mark.parametrize(
    ("is_tied", "recipe"),
    [
        (True, {"head": {}}),
        (False, {"head": {}}),
        (True, {"head": {}, "rotation": True}),
        (True, {"linear": {"smoothing": 0.5, "fold": True}, "head": {}}),
        (True, {"linear": {"format": "nvfp4", "smoothing": 0.5, "fold": True}, "head": {}, "rotation": True}),
    ],
    ids=str,
)
def test_predicted_size_equals_calibrated_size(is_tied, recipe, tmp_path):
    model = tiny.build_model("llama", tie_word_embeddings=is_tied, attention_bias=True).to(torch.bfloat16)
    float_model = tiny.save_checkpoint(model, tmp_path / "float")
    octavo.calibrate(float_model, tmp_path / "quantized", recipe=recipe, **CALIBRATION)
    result = octavo.mix(tmp_path / "quantized", tmp_path / "mixed.yaml", megabytes=100, samples=1)
    assert "lm_head" in result["kept_in_float"]
    octavo.calibrate(float_model, tmp_path / "mixed", recipe=tmp_path / "mixed.yaml", **CALIBRATION)
    assert result["megabytes_before"] == get_megabytes(tmp_path / "quantized")
    assert result["megabytes"] == get_megabytes(tmp_path / "mixed")


def test_tied_head_meets_budget_below_current_size(tmp_path):
    float_model = tiny.save_checkpoint(tiny.build_model("llama", tie_word_embeddings=True), tmp_path / "float")
    octavo.calibrate(float_model, tmp_path / "quantized", recipe={"head": {}}, **CALIBRATION)
    budget = get_megabytes(tmp_path / "quantized") - 0.13  # the INT8 head and its scales have 0.135 MB
    result = octavo.mix(tmp_path / "quantized", tmp_path / "mixed.yaml", megabytes=budget, samples=1)
    assert result["kept_in_float"] == ["lm_head"]
    assert result["megabytes"] <= budget


def test_tight_kl_budget_makes_kv_cache_float(checkpoints, artifacts, tmp_path):
    result = octavo.mix(artifacts["llama"], tmp_path / "mixed.yaml", kl=1e-6, samples=1, dtype="float32")
    octavo.calibrate(checkpoints["llama"], tmp_path / "mixed", recipe=tmp_path / "mixed.yaml", **CALIBRATION)
    assert not octavo.load(tmp_path / "mixed").artifact.qparams.attentions
    assert result["megabytes"] == get_megabytes(tmp_path / "mixed")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one budget"),
        ({"kl": 1, "megabytes": 1}, "exactly one budget"),
        ({"megabytes": 0.1}, "smallest size"),
        ({"kl": -1}, "greater than 0"),
        ({"kl": float("nan")}, "finite"),
    ],
)
def test_invalid_budget_raises_input_error(options, message, artifacts, tmp_path):
    with pytest.raises(octavo.InputError, match=message):
        octavo.mix(artifacts["llama"], tmp_path / "mixed.yaml", **options)
    assert not list(tmp_path.iterdir())


def test_existing_recipe_is_replaced_only_by_successful_overwrite(artifacts, tmp_path):
    recipe_path = tmp_path / "mixed.yaml"
    recipe_path.write_text("previous")
    with pytest.raises(octavo.InputError, match="--overwrite"):
        octavo.mix(artifacts["llama"], recipe_path, kl=1)
    with pytest.raises(OSError, match=re.escape(str(recipe_path))), limit_file_size(100):
        octavo.mix(artifacts["llama"], recipe_path, megabytes=100, samples=1, overwrite=True)
    assert list(tmp_path.iterdir()) == [recipe_path]
    assert recipe_path.read_text() == "previous"
    octavo.mix(artifacts["llama"], recipe_path, megabytes=100, samples=1, overwrite=True)
    assert recipe_path.read_text().startswith("linear:")
