"""Accuracy verdicts: a quantized model against its float model, or against MLPerf's reference scores."""

import math
from collections.abc import Mapping, Sequence
from typing import TypedDict

import numpy as np

from octavo.mlperf.benchmarks import ACCURACY_TARGETS, Benchmark
from octavo.mlperf.metrics.scores import Scores

CONFIDENCE_LEVEL = 0.99  # for all gated metrics together, with the Bonferroni correction
MIN_SAMPLE_COUNT = 10
VERDICT_TARGET = "99"
FALLBACK_LENGTH_METRIC = "tokens_per_sample"
LENGTH_METRICS = ("gen_len", FALLBACK_LENGTH_METRIC)  # these need no reference
RULE_OF_THREE = 3  # an event that is absent from n samples has a rate of at most 3 / n, with 95 % confidence
NO_SCORE_REASON = "the data has no references on which the float model scores; gate on fidelity with --max-kl"
_OUTCOMES_WORST_FIRST = ("fail", "inconclusive", "pass")

Bounds = tuple[float, float]


class Verdict(TypedDict):
    recovery: dict[str, float | None]  # None if the float model scores 0
    intervals: dict[str, list[float] | None]
    verdict: str
    tiers: dict[str, str]
    verdict_reasons: list[str]  # why `verdict` is not "pass"
    samples_needed: int | None  # an estimate of the sample count that would decide an inconclusive verdict


def compute_verdict(
    benchmark: Benchmark, baseline: Scores, quantized: Scores, *, problems: Sequence[str] = ()
) -> Verdict:
    """Compare the per-sample scores of a quantized model with those of its float model.

    A tier passes if each gated metric's confidence interval is within its bounds, and fails if one is entirely
    outside them. No tier passes if a gated metric is missing, or if the runs had `problems`.
    """
    confidence_level = 1 - (1 - CONFIDENCE_LEVEL) / max(len(benchmark.gated_metrics), 1)
    pairs = {
        metric: (_select_scored_values(baseline, metric), _select_scored_values(quantized, metric))
        for metric in baseline.per_sample
    }
    recovery = {}
    intervals = {}
    for metric, (baseline_values, quantized_values) in pairs.items():
        recovery[metric] = _compute_recovery(baseline_values, quantized_values)
        intervals[metric] = _compute_interval(baseline_values, quantized_values, confidence_level)

    tiers = {}
    for target, min_recovery in ACCURACY_TARGETS.items():
        outcomes = ["inconclusive"] if problems else []
        for metric, bounds in _get_verdict_bounds(benchmark, min_recovery, recovery).items():
            outcomes.append(_compare_interval(intervals.get(metric), bounds))
        tiers[target] = min(outcomes, key=_OUTCOMES_WORST_FIRST.index, default="inconclusive")

    verdict_bounds = _get_verdict_bounds(benchmark, ACCURACY_TARGETS[VERDICT_TARGET], recovery)
    reasons = [*problems, *_explain_verdict(verdict_bounds, recovery, intervals)]
    samples_needed = None
    if tiers[VERDICT_TARGET] == "inconclusive":
        samples_needed = _estimate_samples_needed(pairs, verdict_bounds, confidence_level)
    if samples_needed is not None:
        reasons.append(f"about {samples_needed:,} samples would decide the verdict")
    return Verdict(
        recovery=recovery,
        intervals=intervals,
        verdict=tiers[VERDICT_TARGET],
        tiers=tiers,
        verdict_reasons=reasons,
        samples_needed=samples_needed,
    )


def check_mlperf_targets(
    benchmark: Benchmark, metrics: Mapping[str, float], sample_count: int
) -> dict[str, str] | None:
    """Return "pass" or "fail" for each accuracy target, or None without the full data set and all gated metrics."""
    is_complete = sample_count == benchmark.sample_count and metrics.keys() >= set(benchmark.gated_metrics)
    if not benchmark.is_mlperf or not is_complete:
        return None
    return {target: "fail" if list_missed_bounds(benchmark, metrics, target) else "pass" for target in ACCURACY_TARGETS}


def list_missed_bounds(benchmark: Benchmark, metrics: Mapping[str, float], accuracy_target: str) -> list[str]:
    """Describe each gated metric of a full accuracy run that misses MLPerf's `accuracy_target`."""
    references = dict(benchmark.reference_scores)
    if benchmark.length_bound:
        references[benchmark.length_bound.metric] = benchmark.length_bound.reference
    bounds = _get_bounds(benchmark, ACCURACY_TARGETS[accuracy_target], available_metrics=list(metrics))
    missed = []
    for metric, (min_ratio, max_ratio) in bounds.items():
        minimum = min_ratio * references[metric]
        maximum = max_ratio * references[metric]
        if metrics[metric] < minimum:
            missed.append(f"{metric} is {metrics[metric]:.8g}, below the minimum of {minimum:.8g}")
        elif metrics[metric] > maximum:
            missed.append(f"{metric} is {metrics[metric]:.8g}, above the maximum of {maximum:.8g}")
    return missed


def _select_scored_values(scores: Scores, metric: str) -> np.ndarray:
    """Return the per-sample values of `metric`, without the rows that lack the reference that it needs."""
    values = np.array(scores.per_sample[metric], dtype=float)
    return values if metric in LENGTH_METRICS else np.delete(values, list(scores.unlabelled_indices))


def _get_bounds(benchmark: Benchmark, min_recovery: float, available_metrics: Sequence[str]) -> dict[str, Bounds]:
    """Return the permitted range of each gated metric's ratio to its reference."""
    bounds = dict.fromkeys(benchmark.gated_metrics, (min_recovery, math.inf))
    length_bound = benchmark.length_bound
    if length_bound:
        bounds[length_bound.metric] = (length_bound.min_ratio, length_bound.max_ratio)
        # The token count cannot replace a missing length metric for a pass, but it can still show a failure.
        if length_bound.metric not in available_metrics and FALLBACK_LENGTH_METRIC in available_metrics:
            bounds[FALLBACK_LENGTH_METRIC] = bounds[length_bound.metric]
    return bounds


def _get_verdict_bounds(
    benchmark: Benchmark, min_recovery: float, recovery: Mapping[str, float | None]
) -> dict[str, Bounds]:
    """Outside MLPerf, a metric is gated only if the data has it and the float model's score is not 0."""
    bounds = _get_bounds(benchmark, min_recovery, available_metrics=list(recovery))
    if benchmark.is_mlperf:
        return bounds
    return {metric: metric_bounds for metric, metric_bounds in bounds.items() if recovery.get(metric) is not None}


def _compute_recovery(baseline: np.ndarray, quantized: np.ndarray) -> float | None:
    return float(quantized.sum() / baseline.sum()) if baseline.any() else None


def _compute_interval(baseline: np.ndarray, quantized: np.ndarray, confidence_level: float) -> list[float] | None:
    """Return the paired Student's t interval of the mean difference, as a range of the recovery."""
    from scipy.special import stdtrit

    sample_count = len(baseline)
    recovery = _compute_recovery(baseline, quantized)
    if recovery is None or sample_count < MIN_SAMPLE_COUNT:
        return None
    standard_error = np.std(quantized - baseline, ddof=1) / math.sqrt(sample_count)
    critical_value = stdtrit(sample_count - 1, (1 + confidence_level) / 2)
    margin = float(critical_value * standard_error / baseline.mean())
    # The variance shows no loss that is absent from the sample; the rule of three bounds the rate of such a loss.
    lower_end = min(recovery - margin, recovery * (1 - RULE_OF_THREE / sample_count))
    return [max(lower_end, 0.0), recovery + margin]


def _compare_interval(interval: Sequence[float] | None, bounds: Bounds) -> str:
    if interval is None:
        return "inconclusive"
    lower_end, upper_end = interval
    min_ratio, max_ratio = bounds
    if upper_end < min_ratio or lower_end > max_ratio:
        return "fail"
    return "pass" if min_ratio <= lower_end and upper_end <= max_ratio else "inconclusive"


def _estimate_samples_needed(
    pairs: Mapping[str, tuple[np.ndarray, np.ndarray]], bounds: Mapping[str, Bounds], confidence_level: float
) -> int | None:
    """Return the sample count at which every interval would pass or one would fail, to two significant digits.

    It assumes the observed variance and recovery, except that quantization does not improve a score. Returns None if
    there is no estimate, or if the number of samples is not what prevents a decision.
    """
    from scipy.special import ndtri

    counts_to_pass = []
    counts_to_fail = []
    sample_count = 0
    for metric in bounds.keys() & pairs.keys():
        baseline, quantized = pairs[metric]
        min_ratio, max_ratio = bounds[metric]
        sample_count = len(baseline)
        recovery = _compute_recovery(baseline, quantized)
        if recovery is None or sample_count < 2:
            return None
        if math.isinf(max_ratio):
            recovery = min(recovery, 1.0)
        distance = min(recovery - min_ratio, max_ratio - recovery)  # negative outside the bounds
        if distance == 0:
            return None
        unit_margin = ndtri((1 + confidence_level) / 2) * np.std(quantized - baseline, ddof=1) / baseline.mean()
        count = (unit_margin / distance) ** 2
        if distance < 0:
            counts_to_fail.append(count)
        else:
            counts_to_pass.append(max(count, RULE_OF_THREE / (1 - min_ratio / recovery)))
    if not counts_to_fail and max(counts_to_pass, default=0) <= sample_count:
        return None
    estimate = max(min(counts_to_fail) if counts_to_fail else max(counts_to_pass), sample_count + 1, MIN_SAMPLE_COUNT)
    unit = 10 ** (math.floor(math.log10(estimate)) - 1)
    return math.ceil(estimate / unit) * unit


def _explain_verdict(
    verdict_bounds: Mapping[str, Bounds],
    recovery: Mapping[str, float | None],
    intervals: Mapping[str, list[float] | None],
) -> list[str]:
    """Describe each gated metric that does not pass at `VERDICT_TARGET`."""
    reasons = [] if verdict_bounds else [NO_SCORE_REASON]
    for metric, bounds in verdict_bounds.items():
        interval = intervals.get(metric)
        outcome = _compare_interval(interval, bounds)
        if metric not in intervals:
            reasons.append(f"the gated metric {metric} was not computed")
        elif recovery[metric] is None:
            reasons.append(f"the float model's {metric} is 0, so its recovery is undefined")
        elif interval is None:
            reasons.append(f"a confidence interval needs at least {MIN_SAMPLE_COUNT} samples")
        elif outcome == "fail":
            reasons.append(f"the interval of {metric} is outside its bounds")
        elif outcome == "inconclusive":
            reasons.append("a confidence interval includes its bound")
    return list(dict.fromkeys(reasons))
