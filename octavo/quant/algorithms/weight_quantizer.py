"""Choosing the scales of float weights, and quantizing the weights with them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.ops.formats import INT4, NumberFormat
from octavo.ops.groups import expand_groups
from octavo.quant.algorithms.gptq import round_with_zero_point, run_gptq
from octavo.quant.qparams import LinearQParams

# Candidate multiples of a group's range. Those above 1 map it to where a float format's values are denser.
CLIP_RATIOS = (1.0, 0.95, 0.9, 0.85, 0.8, 1.1, 1.25, 1.5)
INT4_CLIP_RATIOS = (1.0, 0.97, 0.94, 0.91, 0.88, 0.85, 0.81, 0.77)


class ExpandedQParams(NamedTuple):
    """The qparams of each element of a weight. Both are [out_features, in_features]."""

    scale: Tensor  # float32
    zero_point: Tensor | None = None  # int8; None if the weight is symmetric


def expand_qparams(layer: LinearQParams, shape: Sequence[int]) -> ExpandedQParams:
    """Expand the stored qparams of a layer whose weight has the unpacked `shape`."""
    return ExpandedQParams(layer.expand_weight_scale(shape), layer.expand_weight_zero_point(shape))


class WeightQuantizer:
    """The qparams of the float32 matrix `weight`. They are min-max qparams until `search_scales` is called.

    Layers that are fused at run time must have equal global scales, so they pass the same `global_amax`.

    Attributes:
        scales: One per group, in the format's scale dtype.
        zero_points: int8, one per group, or None unless `has_zero_point`.
        global_scale: float32 [1], or None if the format has none.
    """

    def __init__(
        self, weight: Tensor, number_format: NumberFormat, global_amax: Tensor, *, has_zero_point: bool = False
    ) -> None:
        self._weight = weight
        self._format = number_format
        self._has_zero_point = has_zero_point
        groups = number_format.view_as_groups(weight)
        self._group_min = groups.amin((1, 3)).clamp(max=0)
        self._group_max = groups.amax((1, 3)).clamp(min=0)
        self.global_scale = number_format.compute_global_scale(global_amax)
        self.zero_points: Tensor | None = None
        self._set_clip_ratio(1.0)

    @property
    def expanded_qparams(self) -> ExpandedQParams:
        shape = self._weight.shape
        scale = self._format.expand_scales(self.scales, self.global_scale, shape)
        if self.zero_points is None:
            return ExpandedQParams(scale)
        return ExpandedQParams(scale, expand_groups(self.zero_points, self._format.group_size, shape))

    def fake_quantize(self) -> Tensor:
        """Return the weight after rounding to nearest and dequantizing."""
        scale, zero_point = self.expanded_qparams
        return round_with_zero_point(self._weight / scale, zero_point, self._format).mul_(scale)

    def search_scales(self, column_importance: Tensor | float = 1.0) -> None:
        """Give each group the clip ratio with the least squared error, weighted by `column_importance`."""
        clip_ratios = INT4_CLIP_RATIOS if self._format.element is INT4.element else CLIP_RATIOS
        group_errors = []
        for clip_ratio in clip_ratios:
            self._set_clip_ratio(clip_ratio)
            squared_error = self.fake_quantize().sub_(self._weight).square_().mul_(column_importance)
            group_errors.append(self._format.view_as_groups(squared_error).sum((1, 3)))
        best_indices = torch.stack(group_errors, dim=2).argmin(2)
        self._set_clip_ratio(self._weight.new_tensor(clip_ratios)[best_indices])

    def _set_clip_ratio(self, clip_ratio: Tensor | float) -> None:
        minimum = self._group_min * clip_ratio
        maximum = self._group_max * clip_ratio
        if self._has_zero_point:
            self.scales, self.zero_points = self._format.compute_asymmetric_qparams(minimum, maximum)
        else:
            self.scales = self._format.compute_group_scales(maximum.maximum(-minimum), self.global_scale)


def quantize_stacked_weights(
    weight: Tensor, layers: Sequence[ExpandedQParams], number_format: NumberFormat, hessian: Tensor | None = None
) -> list[Tensor]:
    """Quantize and pack the weights of layers that share an input.

    Args:
        weight: The layers' float32 weights, concatenated to [total_out_features, in_features].
        layers: The qparams of each layer. Either all have zero points, or none.
        number_format: The format to pack into.
        hessian: `x.T @ x` of the input, to quantize with GPTQ. None rounds to nearest.

    Returns:
        Each layer's packed weight, in its own storage.
    """
    row_counts = [len(layer.scale) for layer in layers]
    if hessian is None:
        unscaled = [
            _divide_by_scale(rows, layer, number_format) for rows, layer in zip(weight.split(row_counts), layers)
        ]
    else:
        scale = torch.cat([layer.scale for layer in layers])
        zero_points = [layer.zero_point for layer in layers if layer.zero_point is not None]
        zero_point = torch.cat(zero_points) if zero_points else None
        unscaled = list(run_gptq(weight, scale, hessian, number_format, zero_point).split(row_counts))
    return [
        number_format.pack_(rows, 0 if layer.zero_point is None else layer.zero_point)
        for rows, layer in zip(unscaled, layers)
    ]


def _divide_by_scale(weight: Tensor, qparams: ExpandedQParams, number_format: NumberFormat) -> Tensor:
    # The two forms can differ by 1 LSB. Group formats are specified with a division; `ops.quantize` multiplies.
    if number_format.group_size:
        return weight / qparams.scale
    return weight * qparams.scale[:, :1].reciprocal()
