"""Mixed precision for a head with several linear layers."""

import pytest

import octavo
from tests import tiny

TEXTS = ["The town has a mill and a bridge.", "A glacier forms where snow falls."]


@pytest.mark.slow
def test_pooler_and_classifier_stay_in_float_together(tmp_path):
    float_model = tiny.save_encoder("sequence-classification", tmp_path / "float")
    recipe = {"linear": {"format": "float"}, "attention": {"format": "float"}, "head": {"format": "int8"}}
    octavo.calibrate(float_model, tmp_path / "quantized", calibration=TEXTS, recipe=recipe)

    result = octavo.mix(tmp_path / "quantized", tmp_path / "float.yaml", megabytes=100, data=TEXTS)
    assert result["kept_in_float"] == ["bert.pooler.dense", "classifier"]

    classifier_only_budget = result["megabytes_before"] + 0.01  # the pooler adds 0.049 MB
    result = octavo.mix(tmp_path / "quantized", tmp_path / "int8.yaml", megabytes=classifier_only_budget, data=TEXTS)
    assert result["kept_in_float"] == []
