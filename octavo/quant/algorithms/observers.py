"""Observers: each accumulates one statistic of an activation over the calibration batches."""

import math
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from octavo.errors import InputError
from octavo.ops.formats import INT8

Preprocess = Callable[[Tensor], Tensor]  # applied to each batch before an observer reads it

MIN_CHANNEL_AMAX_FRACTION = 0.1
MIN_CHANNEL_AMAX = 1e-5


class Observer(Protocol):
    def update(self, x: Tensor) -> None:
        """Accumulate one batch `x` of shape [num_tokens, num_channels], without modifying it."""


def clamp_channel_amax(channel_amax: Tensor) -> Tensor:
    """Raise each entry of `channel_amax` ([num_channels]) to at least MIN_CHANNEL_AMAX_FRACTION of the median.

    A channel that is near zero during calibration would otherwise get a tiny scale and saturate at inference.
    """
    lower_bound = (MIN_CHANNEL_AMAX_FRACTION * channel_amax.median()).clamp(min=MIN_CHANNEL_AMAX)
    return channel_amax.clamp(min=lower_bound)


def validate_range(scale_name: str, bounds: Tensor) -> None:
    """Raise `InputError` if the observed `bounds` would make the scale `scale_name` zero or non-finite."""
    if not bounds.isfinite().all():
        raise InputError(f"{scale_name} is not finite: the model's activations contain NaN or infinity")
    if not bounds.any():
        raise InputError(f"{scale_name} would be zero: the activation is zero for every calibration token")


def compute_cross_moment(left: Tensor, right: Tensor) -> Tensor:
    """Return `left.T @ right` in float32. Both are [num_tokens, any width], of one dtype."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.mm(left.T, right, out_dtype=torch.float32)
    return left.float().T @ right.float()


class ChannelStatsObserver:
    """Per-channel minimum, maximum and root mean square, each float32 [num_channels]. The range always contains 0."""

    def __init__(self, preprocess: Preprocess | None = None) -> None:
        self._preprocess = preprocess
        self.min = torch.tensor(0.0)
        self.max = torch.tensor(0.0)
        self.sum_of_squares = torch.tensor(0.0)
        self.token_count = 0

    def update(self, x: Tensor) -> None:
        if self._preprocess is not None:
            x = self._preprocess(x)
        self.min = x.amin(0).float().minimum(self.min)
        self.max = x.amax(0).float().maximum(self.max)
        self.sum_of_squares = x.float().square().sum(0) + self.sum_of_squares
        self.token_count += len(x)

    @property
    def amax(self) -> Tensor:
        return self.max.maximum(-self.min)

    @property
    def rms(self) -> Tensor:
        return (self.sum_of_squares / self.token_count).sqrt()


class MeanMagnitudeObserver:
    """The per-channel mean absolute value, float32 [num_channels]."""

    def __init__(self) -> None:
        self._sum = torch.tensor(0.0)
        self._token_count = 0

    def update(self, x: Tensor) -> None:
        self._sum = x.abs().sum(0, dtype=torch.float32) + self._sum
        self._token_count += len(x)

    @property
    def mean(self) -> Tensor:
        return self._sum / self._token_count


class PercentileObserver:
    """The exact lower and upper `percentile` of a tensor with `value_count` values in all. Stores only the tails."""

    def __init__(self, percentile: float, value_count: int, preprocess: Preprocess | None = None) -> None:
        self._preprocess = preprocess
        self._tail_size = 1 + math.floor(value_count * (100 - percentile) / 100)
        self._lower_tail = torch.empty(0)
        self._upper_tail = torch.empty(0)

    def update(self, x: Tensor) -> None:
        if self._preprocess is not None:
            x = self._preprocess(x)
        values = x.flatten()
        if self._tail_size == 1:
            values = torch.stack(values.aminmax())  # much faster than topk
        self._lower_tail = self._merge_tail(self._lower_tail, values, largest=False)
        self._upper_tail = self._merge_tail(self._upper_tail, values, largest=True)

    def compute_range(self) -> tuple[Tensor, Tensor]:
        """Return the lower and upper percentile, extended to contain 0 so that it is exactly representable."""
        return self._lower_tail.max().clamp(max=0), self._upper_tail.min().clamp(min=0)

    def _merge_tail(self, tail: Tensor, values: Tensor, *, largest: bool) -> Tensor:
        candidates = torch.cat([values, tail.to(values)])
        return candidates.topk(min(self._tail_size, len(candidates)), largest=largest, sorted=False).values


class MSEObserver:
    """A histogram of magnitudes in [0, `amax`], for choosing the INT8 clipping threshold with the least error."""

    NUM_BINS = 128

    def __init__(self, amax: Tensor, preprocess: Preprocess | None = None) -> None:
        self._preprocess = preprocess
        self._amax = amax
        self.histogram = torch.zeros(self.NUM_BINS, dtype=torch.float64, device=amax.device)

    def update(self, x: Tensor) -> None:
        if self._preprocess is not None:
            x = self._preprocess(x)
        self.histogram += x.abs().histc(self.NUM_BINS, min=0, max=float(self._amax))

    def compute_threshold(self) -> Tensor:
        """Return the bin edge that minimizes the sum of the squared clipping and rounding errors."""
        edges = torch.arange(1, self.NUM_BINS + 1, dtype=torch.float64, device=self._amax.device) / self.NUM_BINS
        clipping_error = (edges - edges[:, None]).clamp(min=0).square() @ self.histogram
        # Rounding noise is uniform, so its variance is scale ** 2 / 12.
        rounding_error = self.histogram.sum() * (edges / INT8.qmax).square() / 12
        return self._amax * edges[(clipping_error + rounding_error).argmin()].float()


class HessianObserver:
    """`x.T @ x` over all tokens, float32 [num_channels, num_channels]: the Hessian of a layer's squared error."""

    def __init__(self) -> None:
        self.hessian = torch.tensor(0.0)

    def update(self, x: Tensor) -> None:
        self.hessian = compute_cross_moment(x, x).add_(self.hessian)


class TokenSampler:
    """A seeded random `fraction` of the tokens, plus each batch's absmax token, which determines a static scale."""

    def __init__(self, fraction: float) -> None:
        self._fraction = fraction
        self._generator = torch.Generator().manual_seed(0)
        self._sampled_rows: list[Tensor] = []

    def update(self, x: Tensor) -> None:
        sample_size = math.ceil(self._fraction * len(x))
        random_indices = torch.randperm(len(x), generator=self._generator)[:sample_size]
        amax_index = x.abs().amax(1).argmax(0, keepdim=True)
        self._sampled_rows += [x[random_indices].float(), x[amax_index].float()]

    def get_tokens(self) -> Tensor:
        """Return the sampled activations, float32 [num_sampled_tokens, num_channels]."""
        return torch.cat(self._sampled_rows)
