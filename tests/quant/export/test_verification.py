"""The export self-check fails for a wrong program, and passes for a correct one."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import octavo
from octavo.quant.export.pt2 import program, static_attention
from octavo.quant.export.pt2.verification import ExportMismatchError
from tests.support import real
from tests.support.exports import calibrate_one_layer

pytestmark = pytest.mark.slow

BUCKET = {"tokens": 32, "sequences": 1, "context": 128}


def corrupt_scale_on_save(monkeypatch, program_name, scale_name):
    """Multiply one channel of the last tensor named `scale_name` by 1.01, in the saved program only."""
    save_program = program.save_program

    def save_corrupt_program(exported, path):
        if path.stem == program_name:
            name = [name for name in exported.state_dict if name.endswith(scale_name)][-1]
            scale = exported.state_dict[name].clone()
            scale.view(-1)[0] *= 1.01
            exported.state_dict[name] = scale
        save_program(exported, path)

    monkeypatch.setattr(program, "save_program", save_corrupt_program)


@pytest.mark.parametrize(
    ("qlevel", "program_name", "scale_name"),
    [
        (2, "prefill", "down_proj.weight_scale"),
        (3, "decode", "down_proj.column_scale"),
    ],
)
def test_check_fails_for_one_wrong_scale(qlevel, program_name, scale_name, one_layer_artifacts, tmp_path, monkeypatch):
    corrupt_scale_on_save(monkeypatch, program_name, scale_name)
    with pytest.raises(ExportMismatchError, match="program's logits differ from the artifact's"):
        octavo.export(one_layer_artifacts["llama"], tmp_path / "out", qlevel=qlevel, **BUCKET)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("architecture", "qlevel"), [("llama", 3), ("bert", 2)])
def test_check_fails_for_wrong_scale_in_static_attention(
    architecture, qlevel, one_layer_artifacts, tmp_path, monkeypatch
):
    attend_with_mask = static_attention.attend_with_mask
    monkeypatch.setattr(
        static_attention, "attend_with_mask", lambda *args, **kwargs: attend_with_mask(*args, **kwargs) * 1.01
    )
    with pytest.raises(ExportMismatchError, match="attention outputs differ from the artifact's"):
        octavo.export(one_layer_artifacts[architecture], tmp_path / "out", qlevel=qlevel, **BUCKET)
    assert not list(tmp_path.iterdir())


def test_check_passes_for_bfloat16_program(one_layer_artifacts, tmp_path):
    result = octavo.export(one_layer_artifacts["llama"], tmp_path, qlevel=3, dtype="bfloat16", **BUCKET)
    assert result["difference"] <= 1e-5


def test_check_is_exact_with_memory_mapped_float_layers(tmp_path):
    artifact = calibrate_one_layer("llama", tmp_path, {"layers": {"*mlp*": {"format": "float"}}})
    assert octavo.export(artifact, tmp_path / "out")["difference"] == 0


@real.needs_data
def test_check_separates_correct_and_wrong_programs_of_real_weights(tmp_path, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(real.SMOLLM2, num_hidden_layers=2, dtype=torch.float32)
    artifact = tmp_path / "artifact"
    octavo.calibrate(model, artifact, calibration="sample", calibration_samples=2, max_length=128, device="cpu")
    assert octavo.export(artifact, tmp_path / "correct", qlevel=3, **BUCKET)["difference"] <= 1e-5

    corrupt_scale_on_save(monkeypatch, "prefill", "down_proj.weight_scale")
    with pytest.raises(ExportMismatchError):
        octavo.export(artifact, tmp_path / "wrong", qlevel=2, **BUCKET)
