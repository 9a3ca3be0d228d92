"""Calibration of the input quantizer that a group of linear layers shares."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.quant.algorithms.observers import MSEObserver, PercentileObserver, validate_range
from octavo.quant.algorithms.weight_quantizer import WeightQuantizer
from octavo.quant.calibration.calibrator import Observation, PassSetup
from octavo.quant.calibration.smoothing import SmoothingCalibrator
from octavo.quant.graph.specs import LinearGroup
from octavo.quant.qparams import LinearQParams
from octavo.quant.recipe import LinearScheme
from octavo.quant.transforms import transform_input


class InputQParams(NamedTuple):
    """The qparams that the layers of a group share. Those that the scheme does not use are None."""

    smoothing: Tensor | None = None
    scale: Tensor | None = None
    global_scale: Tensor | None = None
    zero_point: Tensor | None = None
    folded_smoothing: Tensor | None = None

    def create_layer_qparams(self, scheme: LinearScheme, quantizer: WeightQuantizer) -> LinearQParams:
        """Combine these qparams with those of one layer's weight."""
        return LinearQParams(
            scheme=scheme,
            weight_scale=quantizer.scales,
            weight_global_scale=quantizer.global_scale,
            weight_zero_point=quantizer.zero_points,
            input_smoothing=self.smoothing,
            folded_smoothing=self.folded_smoothing,
            input_scale=self.scale,
            input_global_scale=self.global_scale,
            input_zero_point=self.zero_point,
        )


class InputCalibrator:
    """Calibrates a group's input in up to three passes: smoothing, range, and MSE clipping."""

    # Each is created when its pass starts, because it depends on the results of the earlier passes.
    _range_observer: PercentileObserver
    _mse_observer: MSEObserver

    def __init__(self, group: LinearGroup, weights: Mapping[str, Tensor], token_count: int) -> None:
        self._group = group
        self._scheme = group.scheme
        self._token_count = token_count
        self._smoothing_calibrator: SmoothingCalibrator | None = None
        if self._scheme.smoothing and not self._scheme.fold:
            self._smoothing_calibrator = SmoothingCalibrator(group, weights, token_count)

    @property
    def passes(self) -> list[PassSetup]:
        passes = [] if self._smoothing_calibrator is None else self._smoothing_calibrator.passes
        if self._scheme.has_input_range:
            passes.append(self._observe_range)
            if self._scheme.input_range == "mse":
                passes.append(self._observe_histogram)
        return passes

    def compute_qparams(self) -> InputQParams:
        if not self._scheme.has_input_range:
            return InputQParams(self._smoothing)
        minimum, maximum = self._compute_percentile_range()
        if self._scheme.input_range == "mse":
            threshold = self._mse_observer.compute_threshold()
            minimum = minimum.maximum(-threshold)
            maximum = maximum.minimum(threshold)

        number_format = self._scheme.number_format
        amax = maximum.maximum(-minimum)
        if self._scheme.scale != "static":
            return InputQParams(self._smoothing, global_scale=number_format.compute_global_scale(amax))
        if not self._scheme.zero_point:
            return InputQParams(self._smoothing, scale=number_format.compute_scale(amax).view(1, 1))
        scale, zero_point = number_format.compute_asymmetric_qparams(minimum, maximum)
        return InputQParams(self._smoothing, scale=scale.view(1, 1), zero_point=zero_point.view(1))

    @functools.cached_property
    def _smoothing(self) -> Tensor | None:
        return None if self._smoothing_calibrator is None else self._smoothing_calibrator.compute_smoothing()

    def _create_input_transform(self) -> functools.partial[Tensor]:
        return functools.partial(transform_input, smoothing=self._smoothing, hadamard=self._scheme.hadamard)

    def _observe_range(self) -> list[Observation]:
        value_count = self._token_count * self._group.linears[0].in_features
        self._range_observer = PercentileObserver(self._scheme.percentile, value_count, self._create_input_transform())
        return [Observation(self._group.input, self._range_observer)]

    def _observe_histogram(self) -> list[Observation]:
        minimum, maximum = self._compute_percentile_range()
        self._mse_observer = MSEObserver(maximum.maximum(-minimum), self._create_input_transform())
        return [Observation(self._group.input, self._mse_observer)]

    def _compute_percentile_range(self) -> tuple[Tensor, Tensor]:
        minimum, maximum = self._range_observer.compute_range()
        validate_range(f"{self._group.name}.input_scale", torch.stack([minimum, maximum]))
        return minimum, maximum
