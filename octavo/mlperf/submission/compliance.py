"""MLPerf's compliance tests. Each is a performance run that logs some responses, and checks of those responses."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from octavo.mlperf.benchmarks import ACCURACY_TARGETS
from octavo.mlperf.loadgen.logs import AccuracyLogEntry, DetailLog
from octavo.mlperf.metrics.scores import Scores

VERIFY_ACCURACY = "verify_accuracy.txt"
VERIFY_PERFORMANCE = "verify_performance.txt"
BASELINE_ACCURACY = "baseline_accuracy.txt"
COMPLIANCE_ACCURACY = "compliance_accuracy.txt"

_RESPONSE_LOGGING = {"mode": 2, "accuracy_log_rng_seed": 720381539243781796}  # mode 2 is PerformanceOnly
AUDIT_OVERRIDES = {
    "TEST01": {**_RESPONSE_LOGGING, "accuracy_log_sampling_target": 4096},
    "TEST06": {
        **_RESPONSE_LOGGING,
        "accuracy_log_sampling_target": 100,
        "min_query_count": 100,
        "min_duration": 0,
        "sample_concatenate_permutation": 0,
    },
}

PERFORMANCE_TOLERANCE = 0.1
LOW_LATENCY_TOLERANCE = 0.2  # for SingleStream, up to LOW_LATENCY_NS
LOW_LATENCY_NS = 200_000
_RESULT_KEYS = {
    "Offline": "result_samples_per_second",
    "Server": "result_completed_samples_per_sec",
    "SingleStream": "early_stopping_latency_ss",
}
_EMPTY_SQUAD_RESPONSE = bytes(8)  # logits for [CLS] only, from which no answer span can be selected


class ComplianceReport(NamedTuple):
    passed: bool
    files: dict[str, str]  # the text of each file that the submission checker reads, by name


def verify_test01_accuracy(
    entries: Sequence[AccuracyLogEntry],
    responses: Sequence[bytes],
    score_responses: Callable[[Sequence[bytes]], Scores],
    accuracy_target: str,
) -> ComplianceReport:
    """Compare the `entries` that TEST01 logged with the accuracy run's `responses`.

    If any bytes differ, verify_accuracy.txt says TEST FAIL, and both runs are scored on the logged samples. The
    test then passes if the two F1 scores agree to within the margin of `accuracy_target`.
    """
    mismatch_count = _count_mismatches(entries, responses)
    is_deterministic = bool(entries) and mismatch_count == 0
    lines = [
        f"num_acc_log_entries = {len(responses)}",
        f"num_perf_log_entries = {len(entries)}",
        f"num_perf_log_data_mismatch = {mismatch_count}",
        "TEST PASS" if is_deterministic else "TEST FAIL",
    ]
    files = {VERIFY_ACCURACY: _join_lines(lines)}
    if mismatch_count == 0:
        return ComplianceReport(is_deterministic, files)

    baseline_responses = [_EMPTY_SQUAD_RESPONSE] * len(responses)
    compliance_responses = [_EMPTY_SQUAD_RESPONSE] * len(responses)
    for entry in entries:
        baseline_responses[entry.sample_index] = responses[entry.sample_index]
        compliance_responses[entry.sample_index] = entry.data
    baseline = score_responses(baseline_responses)
    compliance = score_responses(compliance_responses)
    files[BASELINE_ACCURACY] = baseline.format_accuracy_text()
    files[COMPLIANCE_ACCURACY] = compliance.format_accuracy_text()

    # The submission checker divides by the compliance score, and rejects a score of 0.
    max_difference = (1 - ACCURACY_TARGETS[accuracy_target]) * compliance.metrics["f1"]
    difference = abs(baseline.metrics["f1"] - compliance.metrics["f1"])
    return ComplianceReport(compliance.metrics["f1"] > 0 and difference <= max_difference, files)


def verify_test01_performance(reference_log: DetailLog, test_log: DetailLog) -> ComplianceReport:
    """Check that both runs are valid, and that logging responses changed the result by at most the tolerance."""
    if not reference_log.valid or not test_log.valid:
        return ComplianceReport(False, {VERIFY_PERFORMANCE: "TEST FAIL: Invalid results\n"})
    scenario = reference_log.values["effective_scenario"]
    reference_score = float(reference_log.values[_RESULT_KEYS[scenario]])
    test_score = float(test_log.values[_RESULT_KEYS[scenario]])
    is_low_latency = scenario == "SingleStream" and reference_score <= LOW_LATENCY_NS
    tolerance = LOW_LATENCY_TOLERANCE if is_low_latency else PERFORMANCE_TOLERANCE
    passed = abs(test_score - reference_score) <= tolerance * reference_score
    lines = [
        f"Reference score = {reference_score}",
        f"Test score = {test_score}",
        "TEST PASS" if passed else "TEST FAIL: Test score invalid",
    ]
    return ComplianceReport(passed, {VERIFY_PERFORMANCE: _join_lines(lines)})


def verify_test06(
    entries: Sequence[AccuracyLogEntry], *, dtype: str, stop_ids: Collection[int], scenario: str
) -> ComplianceReport:
    """Check that each response starts with its first token, has no EOS padding, and reports its token count."""
    is_first_token_valid = bool(entries)
    is_eos_valid = bool(entries)
    is_length_valid = bool(entries)
    for entry in entries:
        tokens = np.frombuffer(entry.data, dtype).tolist()
        if not entry.first_token or not entry.data.startswith(entry.first_token):
            is_first_token_valid = False
        if len(tokens) > 1 and tokens[-1] in stop_ids and tokens[-2] in stop_ids:
            is_eos_valid = False
        if entry.token_count != len(tokens):
            is_length_valid = False

    has_first_tokens = scenario != "Offline"
    passed = (is_first_token_valid or not has_first_tokens) and is_eos_valid and is_length_valid
    lines = [
        f"First token check pass: {is_first_token_valid if has_first_tokens else 'Skipped'}",
        f"EOS check pass: {is_eos_valid}",
        f"Sample length check pass: {is_length_valid}",
        f"TEST06 verification {'complete' if passed else 'failed'}",
    ]
    return ComplianceReport(passed, {VERIFY_ACCURACY: _join_lines(lines)})


def _count_mismatches(entries: Sequence[AccuracyLogEntry], responses: Sequence[bytes]) -> int:
    """Count the entries that differ from the previous response to their sample, as MLPerf's verifier does."""
    previous_responses = list(responses)
    mismatch_count = 0
    for entry in entries:
        if entry.data != previous_responses[entry.sample_index]:
            mismatch_count += 1
        previous_responses[entry.sample_index] = entry.data
    return mismatch_count


def _join_lines(lines: Sequence[str]) -> str:
    return "".join(f"{line}\n" for line in lines)
