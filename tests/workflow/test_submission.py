import hashlib
import json
import math
import re

import pytest

import octavo
from octavo.mlperf.loadgen.logs import ACCURACY_LOG, read_accuracy_log
from octavo.mlperf.submission import compliance
from octavo.utils.output_directory import WORK_DIRECTORY
from tests.support.loadgen import (
    SMALL_JOBS,
    patch_benchmark,
    record_loadgen_runs,
    remove_sentence_splitter,
    replace_sentence_splitter,
    write_untimed_user_conf,
)

pytestmark = pytest.mark.slow

MAX_SUBMITTED_LOG_BYTES = 10_240
RUN_LOGS = {"mlperf_log_summary.txt", "mlperf_log_detail.txt"}


@pytest.fixture
def submit(artifacts, tmp_path, monkeypatch):
    """Return a function that runs `submission` into tmp_path/tree, with results that do not depend on timing."""
    replace_sentence_splitter(monkeypatch)
    monkeypatch.setattr(compliance, "PERFORMANCE_TOLERANCE", math.inf)
    monkeypatch.setattr(compliance, "LOW_LATENCY_TOLERANCE", math.inf)

    def run_submission(architecture, model=None, **options):
        defaults = {"system": "box", "user_conf": write_untimed_user_conf(tmp_path), **SMALL_JOBS[architecture]}
        return octavo.submission(model or artifacts[architecture], tmp_path / "tree", **defaults | options)

    return run_submission


def list_names(directory):
    return {path.name for path in directory.iterdir()}


def assert_log_is_truncated_with_hash(submitted_directory, full_log):
    assert (submitted_directory / ACCURACY_LOG).stat().st_size <= MAX_SUBMITTED_LOG_BYTES
    expected_line = f"hash={hashlib.sha256(full_log.read_bytes()).hexdigest()}"
    assert expected_line in (submitted_directory / "accuracy.txt").read_text().splitlines()
    assert read_accuracy_log(full_log)


@pytest.mark.parametrize(
    ("architecture", "options", "name", "scenarios", "test_name"),
    [
        ("bert", {"accuracy_target": 99.9}, "bert-99.9", {"Offline", "SingleStream"}, "TEST01"),
        ("llama", {}, "llama3.1-8b", {"Offline", "Server"}, "TEST06"),
        ("llama", {"system_type": "edge"}, "llama3.1-8b-edge", {"Offline", "SingleStream"}, "TEST06"),
    ],
)
def test_submission_writes_required_scenarios_in_mlperf_layout(
    architecture, options, name, scenarios, test_name, submit, checkpoints, tmp_path
):
    result = submit(architecture, checkpoints[architecture], **options)
    root = tmp_path / "tree/closed/submitter"
    assert list_names(root / "results/box" / name) == scenarios == result["scenarios"].keys()
    assert (result["compliance"], result["missing_scenarios"]) == ({test_name: "pass"}, [])
    for scenario in scenarios:
        directory = root / "results/box" / name / scenario
        full_logs = tmp_path / "tree/full_logs/closed/submitter/box" / name / scenario
        assert result["scenarios"][scenario]["accuracy"]["valid"]
        assert result["scenarios"][scenario]["performance"]["valid"]
        assert all((directory / file).stat().st_size for file in ("user.conf", "README.md", "measurements.json"))
        assert list_names(directory / "performance/run_1") == RUN_LOGS
        assert list_names(directory / test_name / "performance/run_1") == RUN_LOGS
        assert list_names(directory / "accuracy") == RUN_LOGS | {ACCURACY_LOG, "accuracy.txt"}
        assert_log_is_truncated_with_hash(directory / "accuracy", full_logs / "accuracy" / ACCURACY_LOG)
        assert_log_is_truncated_with_hash(directory / test_name / "accuracy", full_logs / test_name / ACCURACY_LOG)

    description = json.loads((root / "systems/box.json").read_text())
    assert (description["division"], description["system_type"]) == ("closed", result["system_type"])
    assert all(description[field] == "" for field in result["fields_to_complete"])
    assert (root / "src" / name / "README.md").exists()
    assert name in (root / "documentation/calibration.md").read_text()
    published_text = "".join(path.read_text() for path in root.rglob("*") if path.is_file())
    assert str(tmp_path.parent) not in published_text


def test_model_calibrated_on_other_data_is_filed_under_open_division(submit, tmp_path):
    result = submit("llama", scenario="Offline")
    assert result["division"] == "open"
    assert "calibrated on sample" in result["open_division_because"][0]
    assert list_names(tmp_path / "tree") == {"open", "full_logs"}
    assert "calibration: sample" in (tmp_path / "tree/open/submitter/documentation/calibration.md").read_text()


@pytest.mark.parametrize(
    ("sample_count", "reference_f1", "expected_problem"),
    [
        (9, 0, None),
        (9, 102, "Offline: the 99 % accuracy target is missed: f1 is"),
        (10, 0, "Offline: the 99 % accuracy target was not checked"),
    ],
)
def test_submission_is_valid_only_if_accuracy_target_is_met(
    sample_count, reference_f1, expected_problem, submit, monkeypatch
):
    patch_benchmark(monkeypatch, "bert", sample_count=sample_count, reference_scores={"f1": reference_f1})
    result = submit("bert", scenario="Offline")
    assert result["valid"] == (expected_problem is None)
    assert all(problem.startswith(expected_problem) for problem in result["problems"])
    assert not result["official"]


def test_failed_test01_performance_check_invalidates_submission(submit, monkeypatch):
    patch_benchmark(monkeypatch, "bert", sample_count=9, reference_scores={"f1": 0})
    monkeypatch.setattr(compliance, "PERFORMANCE_TOLERANCE", -1)
    result = submit("bert", scenario="Offline")
    assert (result["valid"], result["compliance"]) == (False, {"TEST01": "fail"})
    assert result["problems"] == ["Offline: TEST01: verification failed; see verify_performance.txt"]


def test_nondeterministic_test01_submits_both_scores(submit, tmp_path, monkeypatch):
    def read_log_with_changed_first_byte(path):
        entries = read_accuracy_log(path)
        return [entry._replace(data=bytes([entry.data[0] ^ 1]) + entry.data[1:]) for entry in entries]

    monkeypatch.setattr("octavo.workflow.common.scenario_run.read_accuracy_log", read_log_with_changed_first_byte)
    submit("bert", scenario="Offline")
    directory = tmp_path / "tree/open/submitter/results/box/bert-99/Offline/TEST01"
    assert "TEST FAIL" in (directory / "verify_accuracy.txt").read_text()
    expected_names = {ACCURACY_LOG, "accuracy.txt", "baseline_accuracy.txt", "compliance_accuracy.txt"}
    assert list_names(directory / "accuracy") == expected_names
    for name in ("baseline_accuracy.txt", "compliance_accuracy.txt"):
        assert re.match(r'{"exact_match": [\d.]+, "f1": [\d.]+}', (directory / "accuracy" / name).read_text())


@pytest.mark.parametrize("overwrite", [False, True])
def test_interrupted_submission_repeats_only_unfinished_runs(overwrite, submit, tmp_path, monkeypatch):
    runs = record_loadgen_runs(monkeypatch, interrupted_calls=[3, 6])
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            submit("bert", overwrite=overwrite)
    result = submit("bert", overwrite=overwrite)
    expected_runs = ["run_1", "accuracy", "TEST01", "TEST01", "run_1", "accuracy", "accuracy", "TEST01"]
    assert [run.name for run in runs] == expected_runs
    assert result["scenarios"].keys() == {"Offline", "SingleStream"}
    assert not list(tmp_path.rglob(WORK_DIRECTORY))


def test_finished_scenario_is_reused_and_other_job_needs_overwrite(submit, checkpoints, monkeypatch):
    runs = record_loadgen_runs(monkeypatch)
    offline = submit("bert", checkpoints["bert"], scenario="Offline")
    assert offline["missing_scenarios"] == ["SingleStream"]
    both = submit("bert", checkpoints["bert"])
    assert both["performance"] == offline["performance"]
    assert (len(runs), both["missing_scenarios"]) == (6, [])

    with pytest.raises(octavo.InputError, match="another model, data, settings"):
        submit("bert", checkpoints["bert"], samples=3)
    assert len(runs) == 6
    replaced = submit("bert", checkpoints["bert"], scenario="Offline", samples=3, overwrite=True)
    assert replaced["accuracy"]["samples"] == 3


def test_submission_without_sentence_splitter_stops_before_it_starts(submit, tmp_path, monkeypatch):
    remove_sentence_splitter(monkeypatch)
    with pytest.raises(octavo.InputError, match="punkt_tab"):
        submit("llama")
    assert not (tmp_path / "tree").exists()


@pytest.mark.parametrize(
    ("architecture", "options", "message"),
    [
        ("gptj", {}, r"v5\.0"),
        ("llama", {"system_type": "edge", "scenario": "Server"}, "scenario for llama3.1-8b-edge"),
        ("llama", {"system_type": "laptop"}, "system_type"),
        ("llama", {"accuracy_target": 98}, "accuracy_target"),
        ("llama", {"submitter": "../other"}, "submitter"),
    ],
)
def test_invalid_option_raises_input_error_and_writes_nothing(architecture, options, message, submit, tmp_path):
    with pytest.raises(octavo.InputError, match=message):
        submit(architecture, **options)
    assert not (tmp_path / "tree").exists()
