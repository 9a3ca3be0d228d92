import errno
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file

import octavo
from octavo.quant.calibration import writers
from octavo.quant.calibration.pipeline import BlockwiseCalibrator
from octavo.utils.hashing import hash_value
from octavo.utils.safetensors_io import SafetensorsEntry
from tests import tiny
from tests.support.files import read_directory

RELEASE_FIXTURES = Path(__file__).parents[1] / "fixtures" / "release_0_3_0"
FOLDING_RECIPE = {"linear": {"smoothing": "search", "fold": True, "scale": "static"}, "rotation": True}
OPTIONS = {
    "calibration": "sample",
    "calibration_samples": 2,
    "max_length": 64,
    "recipe": FOLDING_RECIPE,
    "device": "cpu",
}
UNUSUAL_TEXTS = [
    "",
    "🙂🎉👩‍👩‍👧",
    "東京は日本の首都です。",
    "مرحبا بالعالم",
    "\x00\x1b[31m<b>[bold]",
    "x" * 1500,
    "\u200b",
]


def run_calibrate(model, out, **overrides):
    return octavo.calibrate(model, out, **OPTIONS | overrides)


def run_calibrate_subprocess(model, out, options, *flags):
    command = [sys.executable, "-m", "tests.quant.calibration.calibrate_subprocess", model, out, json.dumps(options)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    return subprocess.run([*command, *flags], capture_output=True, text=True, env=environment)


def interrupt_calibration(model, out, error, **overrides):
    """Raise `error` halfway through writing the third block's shard."""
    write_tensors = writers.write_tensors

    def write_or_fail(path, tensors):
        if path.name == "weights-002.safetensors":
            path.write_bytes(b"truncated")
            raise error
        write_tensors(path, tensors)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(type(error)):
        patch.setattr(writers, "write_tensors", write_or_fail)
        run_calibrate(model, out, **overrides)


def read_tensor_files(directory):
    return {path.name: load_file(path) for path in directory.glob("*.safetensors")}


@pytest.fixture(scope="module")
def uninterrupted_files(checkpoints, tmp_path_factory):
    out = tmp_path_factory.mktemp("uninterrupted")
    run_calibrate(checkpoints["llama"], out)
    return read_directory(out)


@pytest.fixture
def forbid_compute(monkeypatch):
    monkeypatch.setattr(BlockwiseCalibrator, "quantize_block", lambda *_: pytest.fail("calibration started"))


def test_result_and_manifest_name_the_inputs_without_local_paths(checkpoints, tmp_path):
    (tmp_path / "corpus.txt").write_text("The town has a mill. " * 100)
    (tmp_path / "mine.yaml").write_text("linear: {smoothing: 0.5}")
    out = tmp_path / "out"
    result = run_calibrate(
        checkpoints["llama"], out, calibration=tmp_path / "corpus.txt", recipe=tmp_path / "mine.yaml"
    )

    expected = {
        "model": checkpoints["llama"].name,
        "revision": None,
        "recipe": "mine.yaml",
        "calibration": "corpus.txt",
    }
    provenance = octavo.load(out).artifact.provenance
    assert {key: result[key] for key in expected} == expected
    assert {key: provenance[key] for key in expected} == expected
    assert result["data"] == "corpus.txt"
    assert result["template"] == provenance["calibration_template"] == "none"
    assert (result["samples"], result["tokens"]) == (2, 128)
    for path in out.glob("*.json"):
        assert str(tmp_path.parent) not in path.read_text(), path.name


def test_calibration_list_hash_is_recorded_and_kept_by_stored_qparams(checkpoints, tmp_path):
    rows = [{"id": row_id, "text": "The town has a mill."} for row_id in ("a", "b", "c")]
    (tmp_path / "ids.txt").write_text("c\na\n")
    run_calibrate(checkpoints["llama"], tmp_path / "first", calibration=rows, calibration_ids=tmp_path / "ids.txt")
    octavo.calibrate(checkpoints["llama"], tmp_path / "second", qparams=tmp_path / "first")
    assert octavo.load(tmp_path / "second").artifact.provenance["calibration_ids_hash"] == hash_value(["a", "c"])


def test_few_tokens_and_heavy_clipping_produce_warnings(checkpoints, tmp_path):
    poor = octavo.calibrate(checkpoints["llama"], tmp_path / "poor", calibration=["the the the"], recipe="static")
    assert f"{poor['tokens']} tokens" in poor["warnings"][0]
    assert "clip" in poor["warnings"][1]
    good = octavo.calibrate(checkpoints["llama"], tmp_path / "good", calibration="sample", recipe="static")
    assert good["warnings"] == []


@pytest.mark.parametrize("architecture", ["bert", "llama"])
def test_unusual_text_is_calibrated_on(architecture, checkpoints, tmp_path):
    rows = [{"context": text, "question": text, "output": "a"} for text in UNUSUAL_TEXTS]
    benchmark = "bert" if architecture == "bert" else "llama2-70b"
    result = octavo.calibrate(checkpoints[architecture], tmp_path, calibration=rows, benchmark=benchmark)
    assert result["samples"] >= len(rows) - 1  # an empty row may be skipped
    assert octavo.load(tmp_path).compute_logits([5, 6, 7]).isfinite().all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"max_length": 0}, "max_length must be"),
        ({"max_length": float("nan")}, "max_length must be"),
        ({"calibration_samples": 1.5}, "calibration_samples must be"),
        ({"recipe": "defualt"}, "'defualt' is neither a file nor a shipped recipe.*default"),
        ({"recipe": {"layers": {"*.nothing": {"format": "float"}}}}, "matches no"),
        ({"recipe": {"layers": {2: {"format": "float"}}}}, "matches no"),
        ({"recipe": {"linear": {"smoothin": 0.5}}}, "did you mean 'smoothing'"),
        ({"recipe": {"gelu": "tanh"}}, "no GELU"),
        ({"qparams": RELEASE_FIXTURES / "llama_artifact"}, "--qparams uses the stored recipe"),
    ],
)
def test_invalid_option_raises_input_error_and_writes_nothing(overrides, message, checkpoints, tmp_path):
    with pytest.raises(octavo.InputError, match=message):
        run_calibrate(checkpoints["llama"], tmp_path / "out", **overrides)
    assert list(tmp_path.iterdir()) == []


def test_artifact_as_input_raises_input_error(artifacts, tmp_path):
    with pytest.raises(octavo.InputError, match="already an artifact"):
        run_calibrate(artifacts["llama"], tmp_path)


def test_insufficient_disk_or_memory_is_rejected_before_compute(checkpoints, tmp_path, monkeypatch, forbid_compute):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(OSError, match="MB is free"):
        run_calibrate(checkpoints["llama"], tmp_path / "out")
    low_memory = psutil.virtual_memory()._replace(available=1000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: low_memory)
    with pytest.raises(octavo.InputError, match="GB of memory"):
        run_calibrate(checkpoints["llama"], tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_overwrite_replaces_the_artifact_and_keeps_other_files(checkpoints, uninterrupted_files, tmp_path):
    run_calibrate(checkpoints["gptj"], tmp_path, recipe="default")
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(octavo.InputError, match="--overwrite"):
        run_calibrate(checkpoints["llama"], tmp_path)
    run_calibrate(checkpoints["llama"], tmp_path, overwrite=True)
    assert read_directory(tmp_path) == uninterrupted_files | {"notes.txt": b"mine"}


def test_overwriting_the_float_checkpoint_is_rejected_before_compute(checkpoints, tmp_path, forbid_compute):
    checkpoint = shutil.copytree(checkpoints["llama"], tmp_path / "float")
    with pytest.raises(octavo.InputError, match="Octavo did not write it"):
        run_calibrate(checkpoint, checkpoint, overwrite=True)
    assert read_directory(checkpoint) == read_directory(checkpoints["llama"])


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), KeyboardInterrupt()], ids=repr)
def test_full_disk_or_signal_resumes_to_identical_bytes(error, checkpoints, uninterrupted_files, tmp_path, caplog):
    interrupt_calibration(checkpoints["llama"], tmp_path, error)
    with pytest.raises(octavo.InputError, match="incomplete"):
        octavo.load(tmp_path)
    with caplog.at_level(logging.INFO, logger="octavo"):
        run_calibrate(checkpoints["llama"], tmp_path)
    assert "resuming after 2 finished blocks" in caplog.text
    assert read_directory(tmp_path) == uninterrupted_files


@pytest.mark.parametrize(
    "error", [OSError(errno.EIO, os.strerror(errno.EIO)), octavo.InputError("cannot read")], ids=repr
)
def test_transient_read_error_keeps_finished_blocks(error, checkpoints, uninterrupted_files, tmp_path, caplog):
    read_tensor = SafetensorsEntry.read

    def read_or_fail(entry):
        if list(tmp_path.rglob("weights-001.safetensors")):
            raise error
        return read_tensor(entry)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(type(error)):
        patch.setattr(SafetensorsEntry, "read", read_or_fail)
        run_calibrate(checkpoints["llama"], tmp_path)
    with caplog.at_level(logging.INFO, logger="octavo"):
        run_calibrate(checkpoints["llama"], tmp_path)
    assert "resuming after 2 finished blocks" in caplog.text
    assert read_directory(tmp_path) == uninterrupted_files


def test_error_compensation_resumes_to_identical_bytes(checkpoints, tmp_path):
    linear = {"smoothing": 0.5, "fold": True, "rounding": "gptq", "error_compensation": True}
    recipe = {"linear": linear, "layers": {"*.o_proj": {"error_compensation": False}}}
    run_calibrate(checkpoints["llama"], tmp_path / "uninterrupted", recipe=recipe)
    interrupt_calibration(checkpoints["llama"], tmp_path / "resumed", KeyboardInterrupt(), recipe=recipe)
    run_calibrate(checkpoints["llama"], tmp_path / "resumed", recipe=recipe)
    assert read_directory(tmp_path / "resumed") == read_directory(tmp_path / "uninterrupted")


@pytest.mark.parametrize("recipe", ["w8a16", "mxfp4"])
def test_recipe_without_statistics_is_calibrated_without_data(recipe, checkpoints, tmp_path):
    result = octavo.calibrate(checkpoints["llama"], tmp_path / "without", recipe=recipe, device="cpu")
    run_calibrate(checkpoints["llama"], tmp_path / "with", recipe=recipe)
    assert (result["data"], result["samples"], result["tokens"]) == ("none", 0, 0)
    assert not any("tokens" in warning for warning in result["warnings"])
    for path in (tmp_path / "with").glob("*.safetensors"):
        assert (tmp_path / "without" / path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize(
    ("architecture", "recipe", "expected"),
    [
        ("llama", "default", ["pt2"]),
        ("llama", "w4a16", ["pt2", "compressed-tensors"]),
        ("llama", "vllm", ["pt2", "compressed-tensors"]),
        ("gptj", "vllm", ["pt2", "compressed-tensors"]),
    ],
)
def test_result_lists_the_export_formats(architecture, recipe, expected, tmp_path):
    checkpoint = tiny.save_checkpoint(tiny.build_model(architecture), tmp_path / "float")
    result = run_calibrate(checkpoint, tmp_path / "out", recipe=recipe, calibration_samples=1, max_length=32)
    assert result["export_formats"] == expected


def test_corrupt_finished_shard_is_recomputed(checkpoints, uninterrupted_files, tmp_path):
    interrupt_calibration(checkpoints["llama"], tmp_path, KeyboardInterrupt())
    (shard,) = tmp_path.rglob("weights-001.safetensors")
    shard.write_bytes(shard.read_bytes()[:-100] + bytes(100))
    run_calibrate(checkpoints["llama"], tmp_path)
    assert read_directory(tmp_path) == uninterrupted_files


def test_different_job_does_not_resume_or_delete_finished_blocks(checkpoints, uninterrupted_files, tmp_path):
    out = tmp_path / "out"
    interrupt_calibration(checkpoints["llama"], out, KeyboardInterrupt())
    modified = tiny.build_model("llama")
    modified.model.layers[1].mlp.up_proj.weight.data[1, 1] += 1
    for model, overrides, difference in (
        (tiny.save_checkpoint(modified, tmp_path / "modified"), {}, "model"),
        (checkpoints["llama"], {"recipe": "default"}, "recipe"),
        (checkpoints["llama"], {"max_length": 63}, "data set"),
        (checkpoints["llama"], {"dtype": "bfloat16"}, "device or dtype"),
    ):
        with pytest.raises(octavo.InputError, match=f"with a different {difference};"):
            run_calibrate(model, out, **overrides)
    assert list(out.rglob("weights-001.safetensors"))
    run_calibrate(checkpoints["llama"], out)
    assert read_directory(out) == uninterrupted_files


@pytest.mark.slow
def test_killed_process_resumes_to_identical_bytes(checkpoints, tmp_path):
    model = checkpoints["llama"]
    killed = run_calibrate_subprocess(model, tmp_path / "resumed", OPTIONS, "--kill-after=weights-002.safetensors")
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert "resuming after 2 finished blocks" in run_calibrate_subprocess(model, tmp_path / "resumed", OPTIONS).stderr
    run_calibrate_subprocess(model, tmp_path / "uninterrupted", OPTIONS)  # with the same thread count
    assert read_directory(tmp_path / "resumed") == read_directory(tmp_path / "uninterrupted")
    assert {path.name for path in tmp_path.iterdir()} == {"resumed", "uninterrupted"}


@pytest.mark.slow
def test_memory_does_not_grow_with_depth_and_checkpoint_may_exceed_it(tmp_path):
    memory_budget = 350 * 2**20
    rss_growth = {}
    for depth in (4, 40):
        reference = tiny.build_model("llama", num_hidden_layers=depth, hidden_size=512, intermediate_size=2048)
        checkpoint = tiny.save_checkpoint(reference, tmp_path / f"float{depth}")
        process = run_calibrate_subprocess(
            checkpoint, tmp_path / f"int{depth}", OPTIONS | {"recipe": "default"}, f"--memory-budget={memory_budget}"
        )
        assert process.returncode == 0, process.stderr
        rss_growth[depth] = int(process.stdout)
    checkpoint_bytes = (tmp_path / "float40" / "model.safetensors").stat().st_size
    assert checkpoint_bytes > 1.5 * memory_budget
    assert rss_growth[40] - rss_growth[4] < 0.1 * checkpoint_bytes


@pytest.mark.parametrize(
    ("architecture", "recipe"),
    [
        ("llama", FOLDING_RECIPE),
        ("llama", "w4a16-awq"),
        ("llama", "mxfp4"),
        ("gptj", "default"),
        ("bert", {"linear": {"format": "nvfp4", "weight_range": "mse"}}),
    ],
)
def test_stored_qparams_reproduce_the_artifact_without_data(architecture, recipe, checkpoints, tmp_path):
    run_calibrate(checkpoints[architecture], tmp_path / "first", recipe=recipe)
    shutil.copytree(tmp_path / "first", tmp_path / "qparams", ignore=shutil.ignore_patterns("weights*", "*config*"))
    octavo.calibrate(checkpoints[architecture], tmp_path / "second", qparams=tmp_path / "qparams", device="cpu")
    assert read_directory(tmp_path / "second") == read_directory(tmp_path / "first")


def test_qparams_of_release_0_3_0_apply_to_their_float_model(tmp_path):
    released_artifact = RELEASE_FIXTURES / "llama_artifact"
    result = octavo.calibrate(RELEASE_FIXTURES / "llama_float", tmp_path, qparams=released_artifact, device="cpu")
    # Another CPU's GEMM may round the Hadamard transform differently, which can move an INT8 value by 1 LSB.
    actual = read_tensor_files(tmp_path)
    for file_name, tensors in read_tensor_files(released_artifact).items():
        assert actual[file_name].keys() == tensors.keys()
        for name, expected in tensors.items():
            mismatch_fraction = (actual[file_name][name] != expected).float().mean()
            assert mismatch_fraction <= (1e-3 if expected.dtype == torch.int8 else 0), name
    assert (result["calibration"], result["samples"], result["tokens"]) == ("sample", 8, 4096)
    assert "/models/" not in (tmp_path / "qformat.json").read_text()
    assert octavo.load(tmp_path).load_float_checkpoint().name.endswith("llama_float")


def test_qparams_are_rejected_for_a_model_with_13_changed_embedding_rows(artifacts, tmp_path):
    modified = tiny.build_model("llama")
    modified.model.embed_tokens.weight.data[1:14] += 1
    checkpoint = tiny.save_checkpoint(modified, tmp_path / "modified")
    with pytest.raises(octavo.InputError, match="differ from that model's"):
        octavo.calibrate(checkpoint, tmp_path / "out", qparams=artifacts["llama"])
    assert not (tmp_path / "out").exists()


def test_qparams_are_rejected_for_another_model_and_for_gptq(checkpoints, tmp_path):
    run_calibrate(checkpoints["llama"], tmp_path / "gptq", recipe="best")
    for architecture, qparams, message in (
        ("gptj", tmp_path / "gptq", "were calibrated on"),
        ("llama", RELEASE_FIXTURES / "llama_artifact", "were calibrated on llama_float"),
        ("llama", tmp_path / "gptq", "GPTQ"),
    ):
        with pytest.raises(octavo.InputError, match=message):
            octavo.calibrate(checkpoints[architecture], tmp_path / "out", qparams=qparams)
