"""The real LoadGen, with an engine that has no model."""

import errno
from pathlib import Path

import numpy as np
import psutil
import pytest

from octavo.mlperf import benchmarks
from octavo.mlperf.loadgen.logs import ACCURACY_LOG, DETAIL_LOG, SUMMARY_LOG, read_accuracy_log, require_complete_logs
from octavo.mlperf.loadgen.settings import LoadGenSettings
from octavo.mlperf.loadgen.sut import run_loadgen
from octavo.ops.step import Sample
from tests.support.loadgen import EchoEngine

SAMPLES = [Sample([index, 7, 8]) for index in range(5)]


def run_echo_engine(directory, scenario, *, benchmark=benchmarks.LLAMA3_8B, is_accuracy=False, **overrides):
    overrides = {"min_duration": 0, "target_qps": 5000} | overrides
    settings = LoadGenSettings(benchmark, scenario, is_accuracy=is_accuracy, overrides=overrides)
    return run_loadgen(EchoEngine(), SAMPLES, settings.fit_to_samples(len(SAMPLES)), directory)


@pytest.mark.parametrize("scenario", benchmarks.SCENARIOS)
def test_accuracy_log_has_each_response_and_first_token(scenario, tmp_path):
    assert run_echo_engine(tmp_path, scenario, is_accuracy=True).valid
    entries = sorted(read_accuracy_log(tmp_path / ACCURACY_LOG))
    assert [np.frombuffer(entry.data, np.int32).tolist() for entry in entries] == [sample.tokens for sample in SAMPLES]
    for entry in entries:
        assert entry.token_count == 3
        assert entry.first_token == (None if scenario == "Offline" else entry.data[:4])


@pytest.mark.parametrize(("benchmark", "enabled"), [(benchmarks.LLAMA3_8B, 0), (benchmarks.GPTJ, 1)])
def test_responses_follow_overridden_use_token_latencies(benchmark, enabled, tmp_path):
    log = run_echo_engine(tmp_path, "Server", benchmark=benchmark, is_accuracy=True, use_token_latencies=enabled)
    assert log.valid
    assert {entry.token_count for entry in read_accuracy_log(tmp_path / ACCURACY_LOG)} == {3 if enabled else None}


@pytest.mark.parametrize("benchmark", [benchmarks.GPTJ, benchmarks.LLAMA3_8B], ids=lambda benchmark: benchmark.name)
@pytest.mark.parametrize("scenario", ["Server", "SingleStream"])
def test_run_that_misses_early_stopping_reports_loadgen_reason(benchmark, scenario, tmp_path):
    log = run_echo_engine(tmp_path, scenario, benchmark=benchmark, min_query_count=10)
    assert not log.valid
    assert any("Early stopping is not satisfied" in problem and "queries" in problem for problem in log.problems)


def test_one_token_response_is_reported_as_invalid(tmp_path):
    settings = LoadGenSettings(benchmarks.LLAMA3_8B, "SingleStream", is_accuracy=True).fit_to_samples(2)
    log = run_loadgen(EchoEngine(), [Sample([5]), Sample([6])], settings, tmp_path)
    assert [entry.token_count for entry in read_accuracy_log(tmp_path / ACCURACY_LOG)] == [1, 1]
    assert not log.valid
    assert "Number of tokens" in log.problems[0]


@pytest.mark.parametrize("scenario", ["Offline", "Server", "SingleStream"])
def test_engine_exception_ends_official_length_run(scenario, tmp_path, monkeypatch):
    def raise_error(engine):
        raise MemoryError

    monkeypatch.setattr(EchoEngine, "step", raise_error)
    with pytest.raises(MemoryError):
        run_echo_engine(tmp_path, scenario, min_duration=600_000, target_qps=50)
    assert not [child for child in psutil.Process().children() if "driver.py" in " ".join(child.cmdline())]


def test_audit_config_in_working_directory_has_no_effect(tmp_path, monkeypatch):
    (tmp_path / "audit.config").write_text("*.*.mode = 2\n")
    monkeypatch.chdir(tmp_path)
    log = run_echo_engine(Path("logs"), "Offline", is_accuracy=True)
    assert log.values["effective_test_mode"] == "AccuracyOnly"


@pytest.mark.parametrize("is_accuracy", [False, True])
def test_truncated_log_raises_os_error_with_its_path(is_accuracy, tmp_path):
    run_echo_engine(tmp_path, "Offline", is_accuracy=is_accuracy)
    for name in (ACCURACY_LOG, DETAIL_LOG, SUMMARY_LOG):
        path = tmp_path / name
        content = path.read_bytes()
        last_line_start = content.rindex(b"\n", 0, -1) + 1
        for length in (0, len(content) // 2, last_line_start, len(content) - 1):
            path.write_bytes(content[:length])
            with pytest.raises(OSError) as error:
                require_complete_logs(tmp_path, is_accuracy=is_accuracy)
            assert (error.value.errno, error.value.filename) == (errno.ENOSPC, str(path))
        path.write_bytes(content)
