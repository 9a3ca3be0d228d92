"""The `inspect` command and its HTML report."""

import re
import shutil

import pytest
import torch

import octavo
from tests import tiny
from tests.support.files import limit_file_size
from tests.support.outliers import OUTLIER_LAYER, calibrate_outlier_model


@torch.inference_mode()  # the backward pass must also work for a caller in inference mode
def test_outlier_layer_ranks_first(tmp_path):
    _, artifact = calibrate_outlier_model(tmp_path)
    result = octavo.inspect(artifact, out=tmp_path / "report.html")
    first, second = result["layers"][:2]
    assert first["name"] == OUTLIER_LAYER
    assert first["kl"] > 20 * second["kl"]
    assert first["outlier_before"] > 300
    html = (tmp_path / "report.html").read_text()
    assert html.index(OUTLIER_LAYER) < html.index(second["name"])
    assert result["data"] == "sample"
    assert f"Evaluation data: sample (template: {result['template']})" in html


def test_sizes_are_reported_without_float_model(checkpoints, tmp_path):
    # Weights that no other test has, so that no copy of the float model is known.
    original = tiny.save_checkpoint(tiny.build_model("llama", initializer_range=0.0512), tmp_path / "float")
    artifact = tmp_path / "nvfp4"
    octavo.calibrate(original, artifact, calibration="sample", calibration_samples=2, recipe="nvfp4")
    moved = original.rename(tmp_path / "moved")
    result = octavo.inspect(artifact)
    assert (result["kl"], result["data"], result["template"]) == (None, None, None)
    assert result["bits"] == 4.5
    assert result["report"] == str(tmp_path / "nvfp4.html")
    file_bytes = sum(path.stat().st_size for path in artifact.glob("*.safetensors"))
    assert result["bytes"] == pytest.approx(file_bytes, rel=0.02)

    measured = octavo.inspect(artifact, against=moved, samples=1)
    assert measured["kl"] > 0
    assert measured["report"] is None  # the first report is not replaced
    with pytest.raises(octavo.InputError, match="calibrated from"):
        octavo.inspect(artifact, against=checkpoints["gptj"])


def test_report_escapes_markup_in_samples(artifacts, tmp_path):
    result = octavo.inspect(artifacts["llama"], data=["<img src=x>" * 20], out=tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text()
    assert "&lt;img" in html
    assert "<img" not in html
    assert result["template"] == "none"


@pytest.mark.parametrize("use_default_path", [False, True])
def test_overwrite_replaces_existing_report(use_default_path, artifacts, tmp_path):
    artifact = shutil.copytree(artifacts["bert"], tmp_path / "int8")
    report = tmp_path / "int8.html"
    report.write_text("previous")
    with pytest.raises(octavo.InputError, match="--overwrite"):
        octavo.inspect(artifact, out=report)
    assert report.read_text() == "previous"
    result = octavo.inspect(artifact, samples=1, out=None if use_default_path else report, overwrite=True)
    assert result["report"] == str(report)
    assert report.read_text().rstrip().endswith("</html>")


def test_full_disk_raises_with_path_and_leaves_no_file(artifacts, tmp_path):
    report = tmp_path / "report.html"
    with pytest.raises(OSError, match=re.escape(str(report))), limit_file_size(1000):
        octavo.inspect(artifacts["llama"], samples=1, out=report)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("samples", [0, 1.5, float("nan")])
def test_invalid_sample_count_raises_input_error(samples, artifacts):
    with pytest.raises(octavo.InputError, match="samples must be an integer"):
        octavo.inspect(artifacts["llama"], samples=samples)
