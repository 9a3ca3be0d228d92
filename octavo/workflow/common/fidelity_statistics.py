"""Mean KL divergence and top-1 agreement, with confidence intervals that treat each sample as one cluster."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import numpy as np

CONFIDENCE_LEVEL = 0.95
_UPPER_QUANTILE = (1 + CONFIDENCE_LEVEL) / 2
_MAX_LOG_MARGIN = 20  # prevents an overflow with two very different samples


class SampleFidelity(NamedTuple):
    """Sums over one sample's predictions. A prediction is one distribution, such as that of the next token."""

    kl_sum: float
    agreement_count: int
    prediction_count: int

    @property
    def kl(self) -> float:
        return self.kl_sum / self.prediction_count


class Fidelity(TypedDict):
    kl: float  # KL(float || model), in nats per prediction
    kl_interval: list[float] | None  # None, like `top1_interval`, for a single sample
    top1_agreement: float  # a fraction
    top1_interval: list[float] | None
    samples: int
    predictions: int


def sum_fidelities(parts: Sequence[SampleFidelity]) -> SampleFidelity:
    return SampleFidelity(
        kl_sum=sum(part.kl_sum for part in parts),
        agreement_count=sum(part.agreement_count for part in parts),
        prediction_count=sum(part.prediction_count for part in parts),
    )


def summarize_fidelity(samples: Sequence[SampleFidelity]) -> Fidelity:
    total = sum_fidelities(samples)
    kl_sums, agreement_counts, prediction_counts = np.array(samples, dtype=float).T
    has_intervals = len(samples) > 1
    return Fidelity(
        kl=total.kl,
        kl_interval=_compute_kl_interval(kl_sums, prediction_counts) if has_intervals else None,
        top1_agreement=total.agreement_count / total.prediction_count,
        top1_interval=_compute_proportion_interval(agreement_counts, prediction_counts) if has_intervals else None,
        samples=len(samples),
        predictions=total.prediction_count,
    )


def _compute_clustered_variance(sums: np.ndarray, counts: np.ndarray) -> float:
    """Return the variance of `sums.sum() / counts.sum()`, allowing any correlation within a cluster."""
    residuals = sums - counts * sums.sum() / counts.sum()
    return float(len(sums) * residuals.var(ddof=1) / counts.sum() ** 2)


def _compute_kl_interval(kl_sums: np.ndarray, counts: np.ndarray) -> list[float]:
    """Return Student's t interval of the logarithm of the mean, which is positive and skewed."""
    from scipy.special import stdtrit

    mean = float(kl_sums.sum() / counts.sum())
    if mean == 0:
        return [0.0, 0.0]
    relative_error = math.sqrt(_compute_clustered_variance(kl_sums, counts)) / mean
    log_margin = min(stdtrit(len(counts) - 1, _UPPER_QUANTILE) * relative_error, _MAX_LOG_MARGIN)
    return [mean * math.exp(-log_margin), mean * math.exp(log_margin)]


def _compute_proportion_interval(success_counts: np.ndarray, counts: np.ndarray) -> list[float]:
    """Return the Clopper-Pearson interval for the number of independent trials that has the clustered variance."""
    from scipy.special import betaincinv, ndtri, stdtrit

    proportion = success_counts.sum() / counts.sum()
    variance = _compute_clustered_variance(success_counts, counts)
    trial_count = counts.sum()
    if variance > 0:
        # The variance is itself estimated from few clusters.
        variance *= (stdtrit(len(counts) - 1, _UPPER_QUANTILE) / ndtri(_UPPER_QUANTILE)) ** 2
        trial_count = min(trial_count, proportion * (1 - proportion) / variance)
    successes = proportion * trial_count
    failures = trial_count - successes
    lower_end = betaincinv(successes, failures + 1, 1 - _UPPER_QUANTILE) if proportion > 0 else 0
    upper_end = betaincinv(successes + 1, failures, _UPPER_QUANTILE) if proportion < 1 else 1
    return [float(lower_end), float(upper_end)]
