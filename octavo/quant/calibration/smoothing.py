"""Calibration of the smoothing vector that a group of linear layers shares."""

from collections.abc import Mapping

import torch
from torch import Tensor

from octavo.quant.algorithms.observers import ChannelStatsObserver, MeanMagnitudeObserver, TokenSampler
from octavo.quant.algorithms.smoothquant import ALPHA_CANDIDATES, compute_smoothing, select_smoothing
from octavo.quant.calibration.calibrator import Observation, PassSetup
from octavo.quant.graph.folding import share_amax_across_query_heads
from octavo.quant.graph.specs import LinearGroup

SEARCH_TOKEN_COUNT = 256


def stack_weights(group: LinearGroup, weights: Mapping[str, Tensor]) -> Tensor:
    """Concatenate the group's weights to float32 [total_out_features, in_features]."""
    return torch.cat([weights[linear.weight_name] for linear in group.linears]).float()


class SmoothingCalibrator:
    """Computes a group's smoothing vector from one pass over `token_count` tokens."""

    def __init__(self, group: LinearGroup, weights: Mapping[str, Tensor], token_count: int) -> None:
        self.group = group
        self._weights = weights
        self._channel_stats = ChannelStatsObserver()
        self._mean_magnitude = MeanMagnitudeObserver()
        self._token_sampler = TokenSampler(SEARCH_TOKEN_COUNT / token_count)

    @property
    def passes(self) -> list[PassSetup]:
        return [self._observe_input]

    def compute_smoothing(self) -> Tensor:
        """Return the float32 [in_features] vector that divides the input and multiplies the weights."""
        scheme = self.group.scheme
        weight = stack_weights(self.group, self._weights)
        alphas = ALPHA_CANDIDATES if scheme.smoothing == "search" else [scheme.smoothing]
        candidates = []
        for input_magnitude, weight_magnitude in self._compute_magnitudes(weight):
            if scheme.fold:
                input_magnitude = share_amax_across_query_heads(self.group, input_magnitude)
                weight_magnitude = share_amax_across_query_heads(self.group, weight_magnitude)
            candidates += [compute_smoothing(input_magnitude, weight_magnitude, alpha) for alpha in alphas]
        if scheme.smoothing != "search":
            return candidates[0]
        return select_smoothing(candidates, self._token_sampler.get_tokens(), weight, scheme)

    def _compute_magnitudes(self, weight: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Return the per-channel magnitudes of the input and of `weight`, for each statistic to try."""
        statistic = self.group.scheme.smoothing_statistic
        stats = self._channel_stats
        if statistic == "absmax":
            return [(stats.amax, weight.abs().amax(0))]
        if statistic == "mean":
            return [(self._mean_magnitude.mean, weight.abs().mean(0))]
        weight_rms = weight.square().mean(0).sqrt()
        if statistic == "rms":
            return [(stats.rms, weight_rms)]
        # A sparse channel's absmax is a noisy estimate, and its RMS ignores the values that set a static scale.
        return [(stats.amax, weight.abs().amax(0)), ((stats.amax * stats.rms).sqrt(), weight_rms)]

    def _observe_input(self) -> list[Observation]:
        is_mean = self.group.scheme.smoothing_statistic == "mean"
        observations = [Observation(self.group.input, self._mean_magnitude if is_mean else self._channel_stats)]
        if self.group.scheme.smoothing == "search":
            observations.append(Observation(self.group.input, self._token_sampler))
        return observations
