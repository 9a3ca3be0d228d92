"""Calibration and quantization of the weights of a group of linear layers."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from octavo.errors import InputError
from octavo.quant.algorithms.observers import HessianObserver
from octavo.quant.algorithms.weight_quantizer import WeightQuantizer, expand_qparams, quantize_stacked_weights
from octavo.quant.calibration.calibrator import Observation, PassSetup
from octavo.quant.calibration.linear import InputQParams
from octavo.quant.calibration.smoothing import stack_weights
from octavo.quant.graph.specs import LinearGroup
from octavo.quant.qparams import LayerQParams, LinearQParams
from octavo.quant.transforms import transform_input, transform_weight


class QuantizedLayers(NamedTuple):
    """The quantized operators of a group or of a block."""

    qparams: dict[str, LayerQParams]  # by module name
    weights: dict[str, Tensor]  # packed, by parameter name

    def update(self, other: "QuantizedLayers") -> None:
        self.qparams.update(other.qparams)
        self.weights.update(other.weights)


class WeightCalibrator:
    """Chooses a group's weight scales and quantizes its weights. It needs at most one pass, for the Hessian."""

    def __init__(self, group: LinearGroup, weights: Mapping[str, Tensor]) -> None:
        self._group = group
        self._scheme = group.scheme
        self._weights = weights
        self._hessian_observer: HessianObserver | None = None

    @property
    def passes(self) -> list[PassSetup]:
        # Error compensation observes the Hessian later, in the quantized model.
        return [self._observe_hessian] if self._scheme.needs_hessian and not self._scheme.error_compensation else []

    def quantize_weights(self, input_qparams: InputQParams) -> QuantizedLayers:
        """Quantize the weights in the basis of the transformed input."""
        weight = stack_weights(self._group, self._weights)
        weight = transform_weight(weight, input_qparams.smoothing, self._scheme.hadamard)
        return quantize_group(self._group, weight, input_qparams, self._pop_hessian(input_qparams.smoothing))

    def _observe_hessian(self) -> list[Observation]:
        self._hessian_observer = HessianObserver()
        return [Observation(self._group.input, self._hessian_observer)]

    def _pop_hessian(self, smoothing: Tensor | None) -> Tensor | None:
        """Return the Hessian of the transformed input, if it was observed, and release the observer's copy."""
        if self._hessian_observer is None:
            return None
        hessian = self._hessian_observer.hessian
        self._hessian_observer = None
        validate_hessian(self._group, hessian)
        # For the linear input transform T, the Hessian of x @ T is T.T @ H @ T.
        hessian = transform_input(hessian, smoothing, self._scheme.hadamard)
        return transform_input(hessian.T, smoothing, self._scheme.hadamard)


def validate_hessian(group: LinearGroup, hessian: Tensor) -> None:
    if not hessian.isfinite().all():
        raise InputError(f"the input of {group.name} contains NaN or infinity")


def quantize_group(
    group: LinearGroup, weight: Tensor, input_qparams: InputQParams, hessian: Tensor | None
) -> QuantizedLayers:
    """Choose the qparams of the stacked and transformed float32 `weight`, and quantize it.

    `hessian` is that of the transformed input, and is None unless the scheme needs it.
    """
    scheme = group.scheme
    global_amax = weight.abs().max()
    quantizers = []
    for rows in weight.split([linear.out_features for linear in group.linears]):
        quantizer = WeightQuantizer(rows, scheme.number_format, global_amax, has_zero_point=scheme.weight_zero_point)
        if scheme.weight_range != "minmax":
            quantizer.search_scales(1.0 if hessian is None else hessian.diagonal())
        quantizers.append(quantizer)
    layers = [quantizer.expanded_qparams for quantizer in quantizers]
    gptq_hessian = hessian if scheme.rounding == "gptq" else None
    packed_weights = quantize_stacked_weights(weight, layers, scheme.number_format, gptq_hessian)

    result = QuantizedLayers(qparams={}, weights={})
    for linear, quantizer, packed_weight in zip(group.linears, quantizers, packed_weights):
        result.weights[linear.weight_name] = packed_weight
        result.qparams[linear.name] = input_qparams.create_layer_qparams(scheme, quantizer)
    return result


def apply_group_qparams(
    group: LinearGroup, weights: Mapping[str, Tensor], qparams: Mapping[str, LinearQParams]
) -> dict[str, Tensor]:
    """Round the group's float `weights` to nearest with existing `qparams`. Returns them packed, by parameter name."""
    weight = qparams[group.name].transform_weight(stack_weights(group, weights))
    layers = [expand_qparams(qparams[linear.name], weights[linear.weight_name].shape) for linear in group.linears]
    packed_weights = quantize_stacked_weights(weight, layers, group.scheme.number_format)
    return {linear.weight_name: packed for linear, packed in zip(group.linears, packed_weights)}
