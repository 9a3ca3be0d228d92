"""The decision of `gate`: paired tests of each metric's per-sample values against a baseline's."""

import math
from collections.abc import Mapping
from typing import TypedDict

import numpy as np

from octavo.workflow.common.baseline import KL, Baseline

DEFAULT_KL_TOLERANCE = 0.2
DEFAULT_SCORE_TOLERANCE = 0.005
SIGNIFICANCE_LEVEL = 0.01  # for all metrics together, with the Bonferroni correction
KL_FLOOR = 1e-6  # float32's rounding error in a KL divergence is below this

# Rounding differs between devices, and a paired test tells its effects from a regression. No test is needed where
# rounding cannot explain the change:
MIN_UNTESTED_PREDICTIONS = 2048  # a KL divergence that is a mean over this many predictions
MIN_UNTESTED_KL_INCREASE = 1.0  # relative
MIN_UNTESTED_SCORE_LOSS = 25.0  # in points
MIN_STABLE_MARGIN = 1.0  # a loss on the samples whose logits had at least this margin
MIN_SAMPLES_FOR_KL_TEST = 8  # with fewer, the test would pass almost any increase


class MetricResult(TypedDict):
    value: float
    baseline: float
    change: float | None  # relative to `baseline`; None if that is 0
    tolerance: float  # the largest adverse `change` that passes
    p_value: float | None  # of the one-sided paired t-test; None for a single sample
    passed: bool
    worse_samples: list[int]  # the rows that are worse by more than the tolerance, the worst first


def compare_with_baseline(
    measurement: Baseline, baseline: Baseline, tolerances: Mapping[str, float]
) -> dict[str, MetricResult]:
    """Test each metric of `measurement`. `baseline` must have the same rows, and those metrics."""
    significance_level = SIGNIFICANCE_LEVEL / len(measurement.metric_names)
    results = {}
    for metric in measurement.metric_names:
        default_tolerance = DEFAULT_KL_TOLERANCE if metric == KL else DEFAULT_SCORE_TOLERANCE
        tolerance = tolerances.get(metric, default_tolerance)
        values = np.array(measurement.list_values(metric))
        baseline_values = np.array(baseline.list_values(metric))
        mean = measurement.compute_mean(metric)
        baseline_mean = baseline.compute_mean(metric)
        if metric == KL:
            losses = values - baseline_values
            # A sample's KL divergence varies in proportion to its size, so the test is on the logarithms.
            p_value = _compute_p_value(np.log((values + KL_FLOOR) / (baseline_values + KL_FLOOR)))
            exceeds_tolerance = mean > baseline_mean * (1 + tolerance) + KL_FLOOR
            needs_test = _needs_kl_test(baseline, mean)
        else:
            losses = baseline_values - values
            is_labelled = np.array([sample.labelled for sample in baseline.samples])
            p_value = _compute_p_value(losses[is_labelled])
            exceeds_tolerance = mean < baseline_mean * (1 - tolerance)
            needs_test = _needs_score_test(baseline, losses, tolerated_loss=tolerance * baseline_mean)

        is_significant = p_value is not None and p_value < significance_level
        has_regressed = exceeds_tolerance and (is_significant or not needs_test)
        worst_first = np.argsort(-losses * baseline.list_weights(metric), kind="stable").tolist()
        results[metric] = MetricResult(
            value=mean,
            baseline=baseline_mean,
            change=mean / baseline_mean - 1 if baseline_mean else None,
            tolerance=tolerance,
            p_value=p_value,
            passed=not has_regressed,
            worse_samples=[index for index in worst_first if losses[index] > tolerance * baseline_values[index]],
        )
    return results


def _needs_kl_test(baseline: Baseline, kl: float) -> bool:
    return (
        len(baseline.samples) >= MIN_SAMPLES_FOR_KL_TEST
        and sum(baseline.list_weights(KL)) < MIN_UNTESTED_PREDICTIONS
        and kl < baseline.compute_mean(KL) * (1 + MIN_UNTESTED_KL_INCREASE)
    )


def _needs_score_test(baseline: Baseline, losses: np.ndarray, tolerated_loss: float) -> bool:
    is_stable = np.array([sample.margin >= MIN_STABLE_MARGIN for sample in baseline.samples])
    labelled_count = sum(1 for sample in baseline.samples if sample.labelled)  # the other samples' losses are 0
    mean_loss = losses.sum() / labelled_count
    stable_loss = losses[is_stable].sum() / labelled_count
    return bool(mean_loss < MIN_UNTESTED_SCORE_LOSS and stable_loss <= tolerated_loss)


def _compute_p_value(losses: np.ndarray) -> float | None:
    """Test whether the mean of `losses` is greater than 0, with Student's t-test."""
    from scipy.special import stdtr

    if len(losses) < 2:
        return None
    standard_error = losses.std(ddof=1) / math.sqrt(len(losses))
    if standard_error == 0:
        return 0.0 if losses.mean() > 0 else 1.0
    return float(stdtr(len(losses) - 1, -losses.mean() / standard_error))
