import errno
import json
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

import octavo
from octavo.mlperf.loadgen import sut
from octavo.mlperf.loadgen.logs import ACCURACY_LOG, DETAIL_LOG, SUMMARY_LOG, read_accuracy_log, read_detail_log
from octavo.mlperf.tasks import TASKS
from octavo.utils.output_directory import WORK_DIRECTORY
from octavo.workflow.common.benchmark_job import BenchmarkJob
from tests import tiny
from tests.support.loadgen import (
    SMALL_JOBS,
    SUMMARY_ROWS,
    patch_benchmark,
    record_loadgen_runs,
    wait_until,
    write_untimed_user_conf,
)

SCENARIOS = [(name, scenario) for name in SMALL_JOBS for scenario in ("Offline", "Server", "SingleStream")]


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "scenario"), [*SCENARIOS, ("llama", "Interactive")])
def test_performance_run_is_valid_in_each_scenario(architecture, scenario, artifacts, tmp_path):
    result = octavo.loadgen(
        artifacts[architecture],
        tmp_path / "out",
        scenario=scenario,
        mode="performance",
        user_conf=write_untimed_user_conf(tmp_path),
        **SMALL_JOBS[architecture],
    )
    summary = (tmp_path / "out" / SUMMARY_LOG).read_text()
    assert (result["valid"], result["problems"]) == (True, [])
    assert "Result is : VALID" in summary
    assert "No errors encountered" in summary
    assert "Early stopping satisfied: Yes" in summary
    assert result["samples_per_second"] > 0
    assert not result["official"]
    assert "600 s" in str(result["not_official_because"])


def test_estimated_target_is_reported_and_written_to_user_conf(artifacts, tmp_path):
    result = octavo.loadgen(artifacts["bert"], tmp_path, mode="performance", duration=0.1, **SMALL_JOBS["bert"])
    assert read_detail_log(tmp_path).values["effective_target_qps"] == pytest.approx(result["target_qps"], rel=1e-4)
    assert "bert.Offline.target_qps = " in (tmp_path / "user.conf").read_text()


@pytest.mark.parametrize("scenario", ["Offline", "Server", "SingleStream", "Interactive"])
def test_accuracy_log_matches_generate(scenario, artifacts, tmp_path):
    model = octavo.load(artifacts["llama"])
    result = octavo.loadgen(model, tmp_path, scenario=scenario, sequences=1, **SMALL_JOBS["llama"])
    task = TASKS["llama3.1-8b"].load(SUMMARY_ROWS, model.checkpoint.tokenizer)
    expected = model.generate(
        [sample.tokens for sample in task.samples], max_new_tokens=3, min_new_tokens=1, sequences=1
    )
    entries = sorted(read_accuracy_log(tmp_path / ACCURACY_LOG))
    actual_tokens = [np.frombuffer(entry.data, np.int32).tolist() for entry in entries]
    assert actual_tokens == [output["tokens"] for output in expected["outputs"]]
    assert (result["valid"], result["gen_num"], result["mlperf_targets"]) == (True, len(SUMMARY_ROWS), None)
    assert (result["template"], result["provenance"]["calibration"]) == ("llama3.1-8b", "sample")
    if scenario == "Interactive":
        assert read_detail_log(tmp_path).values["requested_server_ttft_latency"] == 500_000_000


def test_model_that_prefers_eos_first_still_gives_valid_run(tmp_path):
    model = tiny.build_model("gptj")
    model.lm_head.bias.data[model.config.eos_token_id] = 100
    result = octavo.loadgen(
        model,
        tmp_path,
        data=SUMMARY_ROWS,
        benchmark="llama3.1-8b",
        scenario="Server",
        tokenizer=tiny.build_tokenizer(True),
    )
    assert (result["valid"], result["tokens_per_sample"]) == (True, 2)


def test_user_conf_reaches_loadgen_and_ignored_key_warns(artifacts, tmp_path, caplog):
    lines = [
        "#rates",
        "*.*.target_qps = 1",
        "",
        "bert.offline.Target_QPS=40.5  # measured",
        "gptj.*.target_qps = 2",
        "*.Offline.min_duration = 100",
        "*.Offline.performance_sample_count = 2",
    ]
    path = tmp_path / "user.conf"
    path.write_bytes("\r\n".join(lines).encode("utf-16"))
    octavo.loadgen(artifacts["bert"], tmp_path / "out", mode="performance", user_conf=path, **SMALL_JOBS["bert"])
    values = read_detail_log(tmp_path / "out").values
    assert (values["effective_target_qps"], values["effective_min_duration_ms"]) == (40.5, 100)
    assert values["effective_qsl_rng_seed"] != 0, "LoadGen's built-in mlperf.conf was not read"
    assert "performance_sample_count" in caplog.text


def test_run_is_official_only_without_deviations(checkpoints, artifacts, tmp_path, monkeypatch):
    patch_benchmark(monkeypatch, "bert", sample_count=9)
    monkeypatch.setattr("octavo.workflow.common.loadgen_result.list_setting_deviations", lambda settings: [])
    assert octavo.loadgen(checkpoints["bert"], tmp_path / "float", **SMALL_JOBS["bert"])["official"]
    result = octavo.loadgen(artifacts["bert"], tmp_path / "quantized", shards=2, samples=8, **SMALL_JOBS["bert"])
    assert not result["official"]
    assert result["not_official_because"] == [
        "the data has 8 samples, not 9",
        "the model was calibrated on sample, not on MLPerf's calibration set",
        "the run was split into 2 shards",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scenario": "Sever"}, "scenario"),
        ({"mode": "speed"}, "mode"),
        ({"duration": float("nan")}, "duration"),
        ({"duration": 1e300}, "duration"),
        ({"target_qps": -1}, "target_qps"),
        ({"target_qps": 5, "scenario": "SingleStream"}, "SingleStream has no target_qps"),
        ({"samples": 1.5}, "samples"),
        ({"max_new_tokens": 1}, "one-token"),
        ({"find_peak": True}, "find-peak"),
        ({"shards": 0}, "shards"),
        ({"shards": 10}, "number of samples"),
        ({"shards": 2, "shard": 2}, "less than"),
        ({"shards": 2, "mode": "performance"}, "only an accuracy run"),
        ({"benchmark": "gptj", "scenario": "Interactive"}, "scenario for gptj"),
    ],
)
def test_invalid_option_raises_input_error_and_writes_nothing(options, message, artifacts, tmp_path):
    with pytest.raises(octavo.InputError, match=message):
        octavo.loadgen(artifacts["llama"], tmp_path / "out", **SMALL_JOBS["llama"] | options)
    assert not list(tmp_path.iterdir())


def test_scoring_failure_keeps_logs_and_repeat_only_scores(artifacts, tmp_path, monkeypatch):
    def raise_error(job, responses):
        raise MemoryError

    expected = octavo.loadgen(artifacts["bert"], tmp_path / "uninterrupted", **SMALL_JOBS["bert"])
    runs = record_loadgen_runs(monkeypatch)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(BenchmarkJob, "score_responses", raise_error)
        octavo.loadgen(artifacts["bert"], tmp_path / "out", **SMALL_JOBS["bert"])
    with pytest.raises(octavo.InputError, match="different scenario"):
        octavo.loadgen(artifacts["bert"], tmp_path / "out", scenario="SingleStream", **SMALL_JOBS["bert"])
    with pytest.raises(octavo.InputError, match="another unfinished job"):
        octavo.loadgen(artifacts["bert"], tmp_path / "out", shards=2, **SMALL_JOBS["bert"])
    assert octavo.loadgen(artifacts["bert"], tmp_path / "out", **SMALL_JOBS["bert"]) == expected
    assert len(runs) == 1
    assert not (tmp_path / "out" / WORK_DIRECTORY).exists()


def test_full_disk_raises_os_error_and_stage_is_repeated(artifacts, tmp_path, monkeypatch):
    start_driver = sut._start_driver

    def start_driver_with_file_size_limit(*arguments):
        driver = start_driver(*arguments)
        psutil.Process(driver.pid).rlimit(psutil.RLIMIT_FSIZE, (2000, 2000))
        return driver

    with monkeypatch.context() as patch, pytest.raises(OSError) as error:
        patch.setattr(sut, "_start_driver", start_driver_with_file_size_limit)
        octavo.loadgen(artifacts["bert"], tmp_path, **SMALL_JOBS["bert"])
    assert error.value.errno == errno.ENOSPC
    assert error.value.filename.startswith(str(tmp_path))
    assert octavo.loadgen(artifacts["bert"], tmp_path, **SMALL_JOBS["bert"])["valid"]


def test_insufficient_free_space_is_detected_before_loadgen_starts(artifacts, tmp_path, monkeypatch):
    runs = record_loadgen_runs(monkeypatch)
    monkeypatch.setattr("shutil.disk_usage", lambda path: psutil.disk_usage(str(path))._replace(free=1000))
    with pytest.raises(OSError, match="is free"):
        octavo.loadgen(artifacts["bert"], tmp_path, **SMALL_JOBS["bert"])
    assert runs == []


@pytest.mark.parametrize("architecture", ["bert", "llama"])
def test_estimated_log_size_is_an_upper_bound(architecture, artifacts, tmp_path, monkeypatch):
    estimates = []
    monkeypatch.setattr(
        "octavo.utils.output_directory.OutputDirectory.require_free_space", lambda output, size: estimates.append(size)
    )
    octavo.loadgen(artifacts[architecture], tmp_path, data="sample", samples=8, max_new_tokens=8)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= estimates[0]


def test_overwrite_replaces_earlier_run_and_keeps_user_files(artifacts, tmp_path):
    octavo.loadgen(artifacts["bert"], tmp_path, shards=2, **SMALL_JOBS["bert"])
    (tmp_path / "notes.txt").write_text("kept")
    with pytest.raises(octavo.InputError, match="not empty"):
        octavo.loadgen(artifacts["bert"], tmp_path, samples=3, **SMALL_JOBS["bert"])
    result = octavo.loadgen(artifacts["bert"], tmp_path, samples=3, overwrite=True, **SMALL_JOBS["bert"])
    assert json.loads((tmp_path / "accuracy.txt").read_text())["f1"] == result["f1"]
    assert len(read_accuracy_log(tmp_path / ACCURACY_LOG)) == 3
    assert not list(tmp_path.glob("shard-*"))
    assert (tmp_path / "notes.txt").read_text() == "kept"


@pytest.mark.slow
@pytest.mark.parametrize(("signal_number", "expected_status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_signal_ends_server_run_and_loadgen_process(signal_number, expected_status, artifacts, tmp_path, request):
    options = ["--data=sample", "--scenario=Server", "--mode=performance", "--target-qps=1"]
    process = subprocess.Popen(
        [sys.executable, "-m", "octavo", "loadgen", artifacts["llama"], "--out", tmp_path / "out", *options],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits SIG_IGN
    )
    request.addfinalizer(process.kill)
    wait_until(lambda: any(tmp_path.rglob(DETAIL_LOG)) or process.poll() is not None)
    children = psutil.Process(process.pid).children()
    assert children
    process.send_signal(signal_number)
    assert process.wait(timeout=60) == expected_status
    wait_until(lambda: not any(is_alive(child) for child in children))
    assert {path.name for path in tmp_path.iterdir()} <= {"out"}


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
