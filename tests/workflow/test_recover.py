import errno
import json
import logging
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

import octavo
from octavo.quant.recovery.loop import RecoveryLoop
from octavo.quant.recovery.trainer import Trainer
from tests import tiny
from tests.quant.recovery.helpers import SHORT_RUN, calibrate_artifact, create_trainer
from tests.support.files import read_directory
from tests.support.ranks import run_on_two_ranks

RELEASE_FIXTURES = Path(__file__).parents[1] / "fixtures" / "release_0_3_0"
NVFP4_RECIPE = {"linear": {"format": "nvfp4"}, "attention": {"format": "fp8", "scale": "head", "query": "static"}}


@pytest.fixture(scope="module")
def float_checkpoint(tmp_path_factory):
    return tiny.save_checkpoint(tiny.build_model("llama", tie_word_embeddings=True), tmp_path_factory.mktemp("float"))


@pytest.fixture(scope="module")
def nvfp4_artifact(float_checkpoint, tmp_path_factory):
    return calibrate_artifact(float_checkpoint, tmp_path_factory.mktemp("nvfp4"), NVFP4_RECIPE)


@pytest.fixture(scope="module")
def recovery_result(nvfp4_artifact, tmp_path_factory):
    out = tmp_path_factory.mktemp("recovered")
    return octavo.recover(nvfp4_artifact, out, data="sample", held_out="sample", steps=2, window=32)


def run_until_killed(artifact, out, options):
    command = [sys.executable, "-m", "tests.quant.recovery.killed_recovery", artifact, out, json.dumps(options)]
    assert subprocess.run(command).returncode == -signal.SIGKILL


@pytest.mark.slow
def test_recover_lowers_the_kl_of_the_deployed_graph(float_checkpoint, nvfp4_artifact, recovery_result):
    out = recovery_result["artifact"]
    options = {"against": float_checkpoint, "window": 32, "windows": 32}
    kl_before = octavo.perplexity(nvfp4_artifact, "sample", **options)["kl"]
    kl_after = octavo.perplexity(out, "sample", **options)["kl"]
    assert kl_after < 0.8 * kl_before
    assert recovery_result["kl_before"] == pytest.approx(kl_before, rel=0.1)
    assert recovery_result["kl"] == pytest.approx(kl_after, rel=0.1)
    assert (recovery_result["data"], recovery_result["template"]) == ("sample", "none")
    assert octavo.load(out).artifact.qparams.linears == octavo.load(nvfp4_artifact).artifact.qparams.linears


@pytest.mark.slow
def test_training_without_refit_lowers_the_kl(nvfp4_artifact, tmp_path):
    options = {"data": "sample", "held_out": "sample", "refit": 0, "steps": 80, "window": 32, "rate": 3}
    result = octavo.recover(nvfp4_artifact, tmp_path, **options)
    assert result["kl"] < 0.9 * result["kl_before"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe",
    [
        {"linear": {"format": "int4", "group_size": 32, "weight_zero_point": True}, "attention": {"scale": "token"}},
        {"linear": {"format": "mxfp4"}, "attention": {"format": "float"}},
    ],
    ids=["int4", "mxfp4"],
)
@pytest.mark.parametrize("refit", [0, 32])
def test_refit_and_training_each_lower_the_kl_of_group_formats(recipe, refit, float_checkpoint, tmp_path):
    artifact = calibrate_artifact(float_checkpoint, tmp_path / "calibrated", recipe)
    result = octavo.recover(artifact, tmp_path / "recovered", **SHORT_RUN | {"refit": refit, "every": 6})
    assert result["kl"] < result["kl_before"]


@pytest.mark.slow
def test_recover_keeps_input_weights_when_held_out_kl_increases(nvfp4_artifact, tmp_path):
    result = octavo.recover(nvfp4_artifact, tmp_path, **SHORT_RUN | {"rate": 1000, "refit": 0})
    assert result["steps"] == 0
    assert "unchanged" in result["warnings"][0]
    recovered = octavo.load(tmp_path).artifact
    assert not recovered.retrained
    original_weights = octavo.load(nvfp4_artifact).artifact.weights
    torch.testing.assert_close(dict(recovered.weights), dict(original_weights), rtol=0, atol=0)


@pytest.mark.slow
def test_retraining_is_reported_to_mlperf_even_after_an_export(recovery_result, tmp_path):
    options = {"data": "sample", "samples": 2, "max_new_tokens": 2}
    octavo.export(recovery_result["artifact"], tmp_path / "exported", format="compressed-tensors")
    result = octavo.loadgen(tmp_path / "exported", tmp_path / "logs", **options)
    assert any("retrained" in reason for reason in result["not_official_because"])
    octavo.submission(recovery_result["artifact"], tmp_path / "tree", scenario="Offline", duration=0.1, **options)
    (measurements,) = tmp_path.glob("tree/open/**/measurements.json")
    assert json.loads(measurements.read_text())["retraining"] == "Yes"


@pytest.mark.slow
def test_commands_that_would_discard_the_training_raise_input_error(float_checkpoint, recovery_result, tmp_path):
    with pytest.raises(octavo.InputError, match="retrained"):
        octavo.mix(recovery_result["artifact"], tmp_path / "mixed.yaml", kl=0.1)
    with pytest.raises(octavo.InputError, match="retrained"):
        octavo.calibrate(float_checkpoint, tmp_path / "out", qparams=recovery_result["artifact"])


def test_artifact_of_release_0_3_0_is_recovered_without_its_local_path(tmp_path):
    options = SHORT_RUN | {"steps": 1, "refit": 0, "against": RELEASE_FIXTURES / "llama_float"}
    octavo.recover(RELEASE_FIXTURES / "llama_artifact", tmp_path, **options)
    assert "/models/" not in (tmp_path / "qformat.json").read_text()
    assert octavo.load(tmp_path).load_float_checkpoint().name.endswith("llama_float")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data": ["a b " * 20]}, "only one window"),
        ({"rate": float("nan")}, "rate must be"),
        ({"steps": 0}, "steps must be"),
        ({"refit": -1}, "refit must be"),
        ({"batch": 1.5}, "batch must be"),
        ({"seed": float("inf")}, "seed must be"),
        ({"logits_dtype": "int8"}, "dtype must be"),
    ],
)
def test_invalid_option_raises_input_error_and_writes_nothing(overrides, message, nvfp4_artifact, tmp_path):
    with pytest.raises(octavo.InputError, match=message):
        octavo.recover(nvfp4_artifact, tmp_path / "out", **SHORT_RUN | overrides)
    assert list(tmp_path.iterdir()) == []


def test_encoder_and_float_model_raise_input_error(artifacts, checkpoints, tmp_path):
    for model, message in ((artifacts["bert"], "is an encoder"), (checkpoints["llama"], "is a float model")):
        with pytest.raises(octavo.InputError, match=message):
            octavo.recover(model, tmp_path / "out", **SHORT_RUN)
    assert list(tmp_path.iterdir()) == []


def test_insufficient_disk_or_memory_is_rejected_before_compute(nvfp4_artifact, tmp_path, monkeypatch):
    monkeypatch.setattr(RecoveryLoop, "run", lambda *_: pytest.fail("training started"))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2 * 10**6))  # fits only the artifact
    with pytest.raises(OSError, match="MB is free"):
        octavo.recover(nvfp4_artifact, tmp_path / "out", **SHORT_RUN, device="cpu")
    low_memory = psutil.virtual_memory()._replace(available=1000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: low_memory)
    with pytest.raises(octavo.InputError, match="GB of memory"):
        octavo.recover(nvfp4_artifact, tmp_path / "out", **SHORT_RUN, device="cpu")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_failed_checkpoint_write_names_the_path_and_resumes_to_identical_bytes(nvfp4_artifact, tmp_path, caplog):
    options = SHORT_RUN | {"steps": 4, "device": "cpu"}
    file_size_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    update_weights = Trainer.update_weights

    def update_and_limit_file_size(trainer, step, initial_kl):
        update_weights(trainer, step, initial_kl)
        if step == 3:  # a larger write then fails with EFBIG, on the same path as ENOSPC
            resource.setrlimit(resource.RLIMIT_FSIZE, (2 * 10**6, file_size_limits[1]))

    try:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="state-4") as raised:
            patch.setattr(Trainer, "update_weights", update_and_limit_file_size)
            octavo.recover(nvfp4_artifact, tmp_path / "resumed", **options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, file_size_limits)
    assert raised.value.errno == errno.EFBIG

    with caplog.at_level(logging.INFO, logger="octavo"):
        octavo.recover(nvfp4_artifact, tmp_path / "resumed", **options)
    assert "resuming after 2 steps" in caplog.text
    octavo.recover(nvfp4_artifact, tmp_path / "uninterrupted", **options)
    assert read_directory(tmp_path / "resumed") == read_directory(tmp_path / "uninterrupted")


@pytest.mark.slow
def test_killed_run_resumes_to_identical_bytes_only_with_the_same_options(nvfp4_artifact, tmp_path, caplog):
    options = SHORT_RUN | {"steps": 20, "refit": 0, "held_out": "sample", "device": "cpu"}
    run_until_killed(nvfp4_artifact, tmp_path / "resumed", options)
    with pytest.raises(octavo.InputError, match="with a different setting"):
        octavo.recover(nvfp4_artifact, tmp_path / "resumed", **options, seed=1)

    with caplog.at_level(logging.INFO, logger="octavo"):
        resumed = octavo.recover(nvfp4_artifact, tmp_path / "resumed", **options)
    uninterrupted = octavo.recover(nvfp4_artifact, tmp_path / "uninterrupted", **options)

    assert "resuming after 4 steps" in caplog.text
    assert resumed["history"] == uninterrupted["history"]
    assert resumed["steps"] > 4
    assert read_directory(tmp_path / "resumed") == read_directory(tmp_path / "uninterrupted")
    assert {path.name for path in tmp_path.iterdir()} == {"resumed", "uninterrupted"}


@pytest.mark.slow
def test_two_ranks_match_the_loss_gradients_and_refit_of_one(nvfp4_artifact, tmp_path):
    assert run_on_two_ranks("-m", "tests.quant.recovery.two_rank_recovery", nvfp4_artifact, tmp_path).returncode == 0
    one_rank = octavo.recover(nvfp4_artifact, tmp_path / "one_rank", **SHORT_RUN | {"steps": 1}, device="cpu")
    trainer = create_trainer(nvfp4_artifact, "cpu")
    expected_loss = trainer.compute_gradients(step=0)
    for rank in range(2):
        report = torch.load(tmp_path / f"rank{rank}.pt")
        assert report["refit_kl"] == pytest.approx(one_rank["history"]["0"], rel=0.1)
        assert report["loss"] == pytest.approx(expected_loss, rel=1e-5)
        for name, parameter in trainer.parameters.items():
            assert 2 * report["shard_sizes"][name] == parameter.numel()
            assert (report["gradients"][name] - parameter.grad).norm() <= 1e-5 * parameter.grad.norm()


@pytest.mark.slow
def test_two_ranks_resume_the_checkpoint_of_one(nvfp4_artifact, tmp_path):
    options = SHORT_RUN | {"steps": 8, "device": "cpu"}
    out = tmp_path / "two_ranks"
    run_until_killed(nvfp4_artifact, out, options)
    flags = [f"--{name}={value}" for name, value in options.items()]
    two_ranks = json.loads(
        run_on_two_ranks("-m", "octavo", "recover", nvfp4_artifact, "--out", out, *flags, "--json").stdout
    )
    one_rank = octavo.recover(nvfp4_artifact, tmp_path / "one_rank", **options)
    assert two_ranks["history"] == pytest.approx(one_rank["history"], rel=0.03)
    assert two_ranks["history"]["0"] == pytest.approx(one_rank["history"]["0"], rel=1e-3)  # not refitted again
    assert octavo.load(out).artifact.retrained
