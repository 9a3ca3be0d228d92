import json

import numpy as np
import pytest

from octavo.mlperf.loadgen.logs import AccuracyLogEntry
from octavo.mlperf.metrics.scores import Scores
from octavo.mlperf.submission.compliance import verify_test01_accuracy, verify_test01_performance, verify_test06
from tests.support.loadgen import create_performance_log

EOS = 2


def encode_ids(*tokens):
    return np.array(tokens, np.int32).tobytes()


def score_by_sum(responses):
    """A substitute F1: the sum of the responses' integers."""
    return Scores({"exact_match": 0.0, "f1": float(np.frombuffer(b"".join(responses), np.int32).sum())}, {}, [], [])


def verify_logged_value(value, accuracy_target="99", baseline_value=10_000):
    entries = [AccuracyLogEntry(0, encode_ids(value))]
    responses = [encode_ids(baseline_value), encode_ids(10**6)]
    return verify_test01_accuracy(entries, responses, score_by_sum, accuracy_target)


def test_test01_with_equal_bytes_passes_without_scores():
    report = verify_logged_value(10_000)
    assert report.passed
    assert list(report.files) == ["verify_accuracy.txt"]
    assert "TEST PASS" in report.files["verify_accuracy.txt"].splitlines()


@pytest.mark.parametrize(
    ("value", "accuracy_target", "expected"),
    [(10_050, "99", True), (9_850, "99", False), (10_050, "99.9", False), (9_995, "99.9", True)],
)
def test_test01_with_different_bytes_compares_scores_of_logged_samples(value, accuracy_target, expected):
    report = verify_logged_value(value, accuracy_target)
    assert report.passed == expected
    assert "TEST FAIL" in report.files["verify_accuracy.txt"].splitlines()
    assert json.loads(report.files["baseline_accuracy.txt"])["f1"] == 10_000
    assert json.loads(report.files["compliance_accuracy.txt"])["f1"] == value


def test_test01_counts_mismatches_against_previous_response_to_sample():
    entries = [AccuracyLogEntry(0, encode_ids(value)) for value in (5, 6, 6, 6, 5)]
    report = verify_test01_accuracy(entries, [encode_ids(5)], score_by_sum, "99")
    assert "num_perf_log_data_mismatch = 2" in report.files["verify_accuracy.txt"].splitlines()


def test_test01_fails_with_different_bytes_and_zero_scores():
    report = verify_test01_accuracy([AccuracyLogEntry(0, encode_ids(1, -1))], [encode_ids(0, 0)], score_by_sum, "99")
    assert not report.passed


def test_compliance_tests_fail_without_logged_responses():
    assert not verify_test01_accuracy([], [encode_ids(1)], score_by_sum, "99").passed
    report = verify_test06([], dtype="int32", stop_ids=[EOS], scenario="Offline")
    assert not report.passed
    assert "True" not in report.files["verify_accuracy.txt"]


@pytest.mark.parametrize(
    ("scenario", "key", "reference_score", "test_score", "expected"),
    [
        ("Offline", "result_samples_per_second", 100, 91, True),
        ("Offline", "result_samples_per_second", 100, 89, False),
        ("Server", "result_completed_samples_per_sec", 100, 109, True),
        ("Server", "result_completed_samples_per_sec", 100, 111, False),
        ("SingleStream", "early_stopping_latency_ss", 1_000_000, 1_150_000, False),
        ("SingleStream", "early_stopping_latency_ss", 200_000, 230_000, True),
        ("SingleStream", "early_stopping_latency_ss", 200_000, 250_000, False),
    ],
)
def test_test01_performance_must_be_within_tolerance(scenario, key, reference_score, test_score, expected):
    report = verify_test01_performance(
        create_performance_log(scenario, **{key: reference_score}),
        create_performance_log(scenario, **{key: test_score}),
    )
    assert report.passed == expected
    assert ("TEST PASS" in report.files["verify_performance.txt"]) == expected


def test_test01_performance_fails_if_either_run_is_invalid():
    valid_log = create_performance_log(result_samples_per_second=100)
    invalid_log = create_performance_log(valid=False, result_samples_per_second=100)
    assert not verify_test01_performance(valid_log, invalid_log).passed
    assert not verify_test01_performance(invalid_log, valid_log).passed


@pytest.mark.parametrize(
    ("entry", "expected_line"),
    [
        (AccuracyLogEntry(0, encode_ids(6, EOS), encode_ids(5), 2), "First token check pass: False"),
        (AccuracyLogEntry(0, encode_ids(6, EOS), None, 2), "First token check pass: False"),
        (AccuracyLogEntry(0, encode_ids(5, EOS, EOS), encode_ids(5), 3), "EOS check pass: False"),
        (AccuracyLogEntry(0, encode_ids(5, EOS), encode_ids(5), 3), "Sample length check pass: False"),
    ],
)
def test_test06_detects_each_violation(entry, expected_line):
    valid_entry = AccuracyLogEntry(1, encode_ids(7, EOS), encode_ids(7), 2)
    assert verify_test06([valid_entry], dtype="int32", stop_ids=[EOS], scenario="Server").passed
    report = verify_test06([valid_entry, entry], dtype="int32", stop_ids=[EOS], scenario="Server")
    assert not report.passed
    assert [line for line in report.files["verify_accuracy.txt"].splitlines() if "False" in line] == [expected_line]
