"""Fake quantization with the straight-through estimator (STE), on batches of equal-length token windows."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from octavo.ops.element_types import ElementType, get_element_type
from octavo.ops.formats import FORMATS
from octavo.ops.reference.attention import attend_fixed_length_batch
from octavo.ops.reference.quantize import apply_scale
from octavo.ops.step import Batch
from octavo.quant.graph.specs import AttentionSpec, BlockSpec
from octavo.quant.graph.traced_model import TracedModel
from octavo.quant.lowering.levels import AttentionInputs, FakeQuantLevel
from octavo.quant.qparams import QParams
from octavo.quant.simulation.fake_quant import EagerBackend, create_overrides
from octavo.quant.simulation.interpreter import Interpreter


class _StraightThroughEstimator(torch.autograd.Function):
    """Returns `quantized`, and passes the gradient unchanged to `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, quantized: Tensor) -> Tensor:
        return quantized

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return grad_output, None


def round_straight_through(x: Tensor, element: ElementType) -> Tensor:
    """Round float32 `x` to the values of `element`, with an identity gradient. Returns float32."""
    return _StraightThroughEstimator.apply(x, element.round(x.detach()))


def pack_windows(windows: Tensor) -> Batch:
    """Pack [num_windows, window_length] token ids. The spans are empty: attention in windows does not read them."""
    window_length = windows.shape[1]
    rows = torch.arange(windows.numel(), device=windows.device)
    return Batch(
        tokens=windows.flatten(),
        positions=rows % window_length,
        segments=torch.full_like(rows, window_length),  # the prompt length, which dynamic RoPE scaling reads
        spans=rows[:0],
        outputs=rows,
    )


class StraightThroughLevel(FakeQuantLevel):
    """Differentiable qlevel 2. Quantized values stay in float32, so that they can carry gradients."""

    def __init__(self, backend: EagerBackend, qparams: QParams, dtype: torch.dtype, window_length: int) -> None:
        super().__init__(backend, qparams, dtype)
        self._window_length = window_length

    def prepare_input(self, name: str, x: Tensor) -> Tensor:
        # One STE around quantize and dequantize, so that the backward pass stores no scales.
        return _StraightThroughEstimator.apply(self.transform_input(name, x), super().prepare_input(name, x.detach()))

    def quantize(self, x: Tensor, scale: Tensor, zero_point: int, dtype: torch.dtype) -> Tensor:
        return round_straight_through(apply_scale(x, scale.reciprocal()) + zero_point, get_element_type(dtype))

    def quantize_blocks(self, x: Tensor, global_scale: Tensor | None, format_name: str) -> tuple[Tensor, Tensor]:
        number_format = FORMATS[format_name].activation_format
        scales = number_format.compute_group_scales(number_format.compute_group_amax(x), global_scale)
        return number_format.round(x / number_format.expand_scales(scales, global_scale, x.shape)), scales

    def attend(self, spec: AttentionSpec, inputs: AttentionInputs, **options: Any) -> Tensor:
        return attend_fixed_length_batch(
            inputs.query, inputs.key, inputs.value, self._window_length, spec.head_size, window=spec.window, **options
        )


class StraightThroughInterpreter(Interpreter):
    """Runs `block` through a `StraightThroughLevel`. With empty `qparams`, that is the float block.

    `weights` is read at each use, so the caller may replace entries between runs.
    """

    def __init__(
        self,
        traced: TracedModel,
        block: BlockSpec,
        weights: Mapping[str, Tensor],
        qparams: QParams,
        *,
        window_length: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.level = StraightThroughLevel(EagerBackend(weights, device), qparams, dtype, window_length)
        names = {linear.name for linear in block.linears if linear.name in qparams.linears}
        names.update(attention.name for attention in block.attentions)  # float attention must also run in windows
        super().__init__(weights, overrides=create_overrides(traced, self.level, names))
