"""`load`, and the `Model` facade."""

import shutil

import pytest
import torch

import octavo
from octavo.generators.beam_search import BeamSearch
from octavo.utils.output_directory import WORK_DIRECTORY
from tests import tiny
from tests.support.checkpoints import compute_short_logits, save_changed_copy, update_json


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "real"),
        ({"qlevel": 3}, "real"),
        ({"kv_format": "float"}, "real"),
        ({"kv_format": "fp8"}, "simulated"),
        ({"qlevel": 2}, "simulated"),
        ({"qlevel": 1}, "float"),
    ],
)
def test_kernels_are_real_only_if_all_operators_have_kernels(options, expected, artifacts, monkeypatch):
    monkeypatch.setattr("octavo.runtime.kernel_support.has_int8_kernels", lambda: True)
    assert octavo.load(artifacts["llama"], device="cpu", **options).describe()["kernels"] == expected


def test_describe_does_not_depend_on_earlier_calls(artifacts, monkeypatch):
    monkeypatch.setattr("octavo.runtime.kernel_support.has_int8_kernels", lambda: True)
    monkeypatch.setattr("octavo.runtime.executable.compile_for_cpu", lambda lowered: torch.nn.Identity())
    model = octavo.load(artifacts["llama"], device="cpu", compile=True)
    assert model.describe()["compiled"]
    assert not model.describe(uses_engine=False)["compiled"]


def test_float_model_has_no_qlevel(checkpoints):
    assert octavo.load(checkpoints["llama"], device="cpu").describe() == {
        "device": "cpu",
        "qlevel": None,
        "kernels": "float",
        "compiled": False,
        "provenance": {
            "model": checkpoints["llama"].name,
            "revision": None,
            "recipe": None,
            "calibration": None,
            "calibration_template": None,
        },
    }


def test_fingerprint_covers_weights_config_and_schemes(checkpoints, artifacts, tmp_path):
    copy = shutil.copytree(checkpoints["llama"], tmp_path / "copy")
    assert octavo.load(copy).fingerprint == octavo.load(checkpoints["llama"]).fingerprint
    update_json(copy / "config.json", rms_norm_eps=0.1)
    models = [
        octavo.load(checkpoints["llama"]),
        octavo.load(copy),
        octavo.load(save_changed_copy(checkpoints["llama"], tmp_path / "changed")),
        octavo.load(artifacts["llama"]),
        octavo.load(artifacts["llama"], kv_format="fp8"),
    ]
    assert len({model.fingerprint for model in models}) == len(models)


def test_release_weights_keeps_logits(artifacts):
    model = octavo.load(artifacts["llama"], device="cpu")
    model.release_weights()
    assert model.checkpoint.weights["model.embed_tokens.weight"].is_meta
    assert torch.equal(model.compute_logits(tiny.sample_prompts(12)[0]), compute_short_logits(artifacts["llama"]))


def test_inapplicable_options_raise_input_error(checkpoints, artifacts):
    cases = [
        (checkpoints["llama"], {"qlevel": 4}, "cannot set qlevel: .* float model"),
        (checkpoints["llama"], {"kv_format": "int8"}, "cannot set kv_format"),
        (artifacts["llama"], {"qlevel": 0}, "qlevel must be one of"),
        (artifacts["llama"], {"qlevel": 2, "compile": True, "device": "cpu"}, "--compile needs"),
        (octavo.load(artifacts["llama"]), {"dtype": "float32"}, "cannot set dtype: .* already loaded"),
        (checkpoints["llama"] / "config.json", {}, "is a file"),
        (checkpoints["llama"] / "missing", {}, "does not exist"),
        (42, {}, "model must be"),
    ]
    for model, options, message in cases:
        with pytest.raises(octavo.InputError, match=message):
            octavo.load(model, **options)


def test_incomplete_output_directory_raises_input_error(tmp_path):
    (tmp_path / WORK_DIRECTORY).mkdir()
    with pytest.raises(octavo.InputError, match="incomplete"):
        octavo.load(tmp_path)


def test_stream_limits_the_default_number_of_beams_in_a_step(monkeypatch):
    monkeypatch.setattr("octavo.generators.generator.DEFAULT_MAX_DECODE_ROWS", 8)
    outputs = octavo.load(tiny.build_model("llama")).stream([[5]] * 3, max_new_tokens=2, beams=4)
    row_counts = []
    sample = BeamSearch.sample

    def record_row_count(search, logits, metadata, inputs):
        row_counts.append(len(logits))
        return sample(search, logits, metadata, inputs)

    monkeypatch.setattr(BeamSearch, "sample", record_row_count)
    assert len(list(outputs)) == 3
    assert max(row_counts) == 8


def test_stream_of_token_ids_needs_no_tokenizer():
    model = octavo.load(tiny.build_model("llama"))
    outputs = list(model.stream([5, 6], max_new_tokens=2, min_new_tokens=2))
    assert [(len(output.values), output.text) for output in outputs] == [(1, ""), (1, "")]
    with pytest.raises(octavo.InputError, match="has no tokenizer"):
        model.generate([5, 6])
