"""GEMMs with 8-bit or 4-bit weights."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.ops.element_types import INT4_OFFSET, cast_output_, unpack_nibbles
from octavo.ops.formats import FP8_BLOCK
from octavo.ops.groups import expand_groups
from octavo.ops.reference.layers import ACTIVATIONS
from octavo.ops.reference.quantize import dequantize_blocks
from octavo.ops.registry import define_composite_operator, define_kernel_operator

FP8_BLOCK_SIZE = FP8_BLOCK.group_size


def _fake_matmul(codes: Tensor, weight: Tensor) -> Tensor:
    accumulator_dtype = torch.int32 if codes.dtype == torch.int8 else torch.float32
    return codes.new_empty(codes.shape[0], weight.shape[0], dtype=accumulator_dtype)


@define_kernel_operator(fake=_fake_matmul)
def matmul(codes: Tensor, weight: Tensor) -> Tensor:
    """Return the [M, N] accumulator `codes @ weight.T`: exact int32 for INT8 `codes`, and otherwise float32.

    `codes` is [M, K] in INT8, FP8 or a float dtype. `weight` is [N, K] in INT8 or FP8.
    """
    if codes.dtype == torch.int8:
        return (codes.double() @ weight.double().T).int()  # float64 represents every int32 exactly
    return codes.float() @ weight.float().T


@define_composite_operator()
def rescale(
    sums: Tensor, row_scale: Tensor | None, column_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Return `sums * column_scale * row_scale + bias`, computed in float32, as [M, N] in the float `dtype`.

    `sums` is the result of `matmul`. `row_scale` is float32 [M, 1], and `column_scale` and `bias` are float32 [N].
    """
    output = sums.to(torch.float32, copy=True).mul_(column_scale)
    if row_scale is not None:
        output.mul_(row_scale)
    if bias is not None:
        output.add_(bias)
    return output.to(dtype)


def _apply_activation(output: Tensor, activation: str, gated: bool) -> Tensor:
    """Apply the `activation` and `gated` arguments of `linear` to its float32 [M, N] `output`."""
    if gated:
        gate = output[:, 0::2].contiguous()
        return ACTIVATIONS[activation](gate).mul_(output[:, 1::2])
    return ACTIVATIONS[activation](output) if activation else output


def _fake_linear(codes: Tensor, weight: Tensor, dtype: torch.dtype, gated: bool, **_: Any) -> Tensor:
    out_features = weight.shape[0] // 2 if gated else weight.shape[0]
    return codes.new_empty(codes.shape[0], out_features, dtype=dtype)


@define_kernel_operator(fake=_fake_linear)
def linear(
    codes: Tensor,
    row_scale: Tensor | None,
    weight: Tensor,
    column_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    activation: str = "",
    gated: bool = False,
    residual: Tensor | None = None,
    multiplier: Tensor | None = None,
    zero_point: int = 0,
    residual_moments: Tensor | None = None,
    residual_gain: Tensor | None = None,
) -> Tensor:
    """Fuse `matmul` with its float32 epilogue: scales, bias, activation, gating, residual and output quantization.

    Args:
        codes: The input, [M, K] in INT8, FP8 or (weight-only) a float dtype.
        row_scale: The input's dynamic scale, float32 [M, 1], or [M, num_groups] for block FP8. None if the input is
            float or its static scale is folded into `column_scale`.
        weight: [N, K] in INT8 or FP8.
        column_scale: The weight's scale, float32 [N]. The shape [N, num_groups] selects block FP8, with groups of
            `FP8_BLOCK_SIZE` along K.
        bias: Float32 [N].
        dtype: The output dtype, float or 8-bit.
        activation: A key of `ACTIVATIONS`, or "" for none.
        gated: The rows of `weight` alternate between gate and up, and the result is `activation(gate) * up`.
        residual: Float [M, out_features], added after the activation.
        multiplier: Float32 [out_features], applied last. With an 8-bit `dtype`, the reciprocal of the output's scale.
        zero_point: Added to an INT8 output.
        residual_moments: Float32 [M, 2] mean and rstd from `quantize_rows`. With `residual_gain`, it applies LayerNorm
            to `residual` before the addition.
        residual_gain: That LayerNorm's weight, float32 [out_features].

    Returns:
        [M, out_features] in `dtype`, where out_features is N / 2 if `gated` and otherwise N.
    """
    if column_scale.ndim == 2:
        assert row_scale is not None
        float_input = dequantize_blocks(codes, row_scale, None, FP8_BLOCK_SIZE, torch.float32)
        float_weight = dequantize_blocks(weight, column_scale, None, FP8_BLOCK_SIZE, torch.float32)
        output = F.linear(float_input, float_weight, bias)
    else:
        output = rescale(matmul(codes, weight), row_scale, column_scale, bias, torch.float32)

    output = _apply_activation(output, activation, gated)
    if residual is not None and residual_moments is not None and residual_gain is not None:
        mean = residual_moments[:, :1]
        rstd = residual_moments[:, 1:]
        output.addcmul_((residual - mean).mul_(rstd), residual_gain)
    elif residual is not None:
        output.add_(residual)

    if multiplier is not None:
        output.mul_(multiplier)
    return cast_output_(output, dtype, zero_point)


def dequantize_int4_weight(weight: Tensor, scales: Tensor, zero_points: Tensor | None, group_size: int) -> Tensor:
    """Return the float32 [N, K] matrix that these arguments of `linear_w4a16` represent."""
    values = unpack_nibbles(weight).float()
    values.sub_(INT4_OFFSET if zero_points is None else expand_groups(zero_points, group_size, values.shape))
    return values.mul_(expand_groups(scales, group_size, values.shape))


def apply_w4a16_epilogue_(
    output: Tensor, bias: Tensor | None, activation: str, gated: bool, residual: Tensor | None
) -> Tensor:
    """Apply these arguments of `linear_w4a16` to the float32 [M, N] `output` of its GEMM. Overwrites `output`."""
    if bias is not None:
        output.add_(bias)
    output = _apply_activation(output, activation, gated)
    return output if residual is None else output.add_(residual)


def _fake_linear_w4a16(x: Tensor, weight: Tensor, gated: bool, **_: Any) -> Tensor:
    return _fake_linear(x, weight, x.dtype, gated)


@define_kernel_operator(fake=_fake_linear_w4a16)
def linear_w4a16(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    group_size: int,
    bias: Tensor | None,
    activation: str = "",
    gated: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """Multiply a float input by packed INT4 weights, with a float32 epilogue: bias, activation, gating and residual.

    Args:
        x: Float [M, K].
        weight: Uint8 [N, K / 2], two unsigned values per byte, with the even column in the low nibble.
        scales: Float32 [N, num_groups]. A weight is `(value - zero_point) * scale`.
        zero_points: Uint8 [N, num_groups], from 0 to 15. None means INT4_OFFSET.
        group_size: The columns per group. The last group is shorter if `group_size` does not divide K.
        bias, activation, gated, residual: As in `linear`.

    Returns:
        [M, out_features] in the dtype of `x`, where out_features is N / 2 if `gated` and otherwise N.
    """
    output = F.linear(x.float(), dequantize_int4_weight(weight, scales, zero_points, group_size))
    return apply_w4a16_epilogue_(output, bias, activation, gated, residual).to(x.dtype)
