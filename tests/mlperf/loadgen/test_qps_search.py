"""The searches, against a simulated system whose results do not depend on timing."""

import pytest

from octavo.mlperf import benchmarks
from octavo.mlperf.loadgen import qps_search
from octavo.mlperf.loadgen.settings import LoadGenSettings
from tests.support.loadgen import create_performance_log

THROUGHPUT = 100
MAX_SERVER_QPS = 73


@pytest.fixture
def attempted_targets(monkeypatch):
    targets = []

    def simulate_loadgen(engine, samples, settings, directory):
        target = settings.overrides[settings.target_key]
        targets.append(target)
        (directory / "target.txt").write_text(str(target))
        is_valid = {
            "Offline": target >= THROUGHPUT,
            "Server": target <= MAX_SERVER_QPS,
            "SingleStream": target <= 1000 / THROUGHPUT,
        }[settings.scenario]
        return create_performance_log(settings.scenario, valid=is_valid, result_samples_per_second=THROUGHPUT)

    monkeypatch.setattr(qps_search, "run_loadgen", simulate_loadgen)
    return targets


def set_trial_throughput(monkeypatch, throughput):
    monkeypatch.setattr(qps_search, "_measure_seconds", lambda engine, samples: len(samples) / throughput)


@pytest.mark.parametrize(
    ("scenario", "trial_throughput", "expected_targets", "expected_validity"),
    [
        ("Offline", 100, [120], True),
        ("Offline", 10, [12, 110], True),
        ("Server", 400, [200, 100, 50], True),
        ("Server", 3200, [1600, 800, 400, 200], False),
        ("SingleStream", 25, [20, 10], True),
    ],
)
def test_invalid_run_is_retried_with_corrected_target(
    scenario, trial_throughput, expected_targets, expected_validity, attempted_targets, monkeypatch, tmp_path
):
    set_trial_throughput(monkeypatch, trial_throughput)
    settings, log = qps_search.measure_performance(None, [0], LoadGenSettings(benchmarks.BERT, scenario), tmp_path)
    assert attempted_targets == pytest.approx(expected_targets)
    assert settings.overrides[settings.target_key] == attempted_targets[-1]
    assert log.valid == expected_validity


def test_given_target_is_not_changed(attempted_targets, tmp_path):
    settings = LoadGenSettings(benchmarks.BERT, "Server").with_values(target_qps=500)
    _, log = qps_search.measure_performance(None, [0], settings, tmp_path)
    assert attempted_targets == [500]
    assert not log.valid


@pytest.mark.parametrize("initial_qps", [5, 72, 500])
def test_peak_search_keeps_logs_of_highest_valid_qps(initial_qps, attempted_targets, tmp_path):
    settings = LoadGenSettings(benchmarks.BERT, "Server").with_values(target_qps=initial_qps)
    settings, log = qps_search.find_peak_qps(None, [0], settings, tmp_path)
    peak_qps = settings.overrides["target_qps"]
    assert log.valid
    assert MAX_SERVER_QPS / 1.05 <= peak_qps <= MAX_SERVER_QPS
    assert [path.read_text() for path in tmp_path.iterdir()] == [str(peak_qps)]
