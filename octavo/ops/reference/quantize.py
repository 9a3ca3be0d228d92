"""Quantization, dequantization, and the transforms that precede them.

A `scale` argument is a float32 matrix with one row per token, or one row for all. Each of its columns covers an equal
group of channels. So [num_tokens, 1] is per token, [1, 1] is per tensor and [1, num_heads] is per head.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from octavo.ops.element_types import cast_output_, get_element_type, upcast_input
from octavo.ops.formats import FORMATS
from octavo.ops.groups import compute_group_amax, expand_groups
from octavo.ops.reference.layers import norm
from octavo.ops.registry import define_composite_operator, define_kernel_operator
from octavo.ops.scale_types import get_scale_type


def apply_scale(x: Tensor, scale: Tensor | None) -> Tensor:
    """Return a contiguous float32 copy of `x` ([num_tokens, width]), multiplied by `scale` unless that is None."""
    x = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    if scale is not None:
        x.unflatten(1, (scale.shape[1], -1)).mul_(scale[:, :, None])
    return x


@functools.cache
def get_hadamard_matrix(size: int, device: torch.device) -> Tensor:
    """Return Sylvester's float32 [size, size] matrix of +1 and -1. Divided by sqrt(size), it is its own inverse."""
    signs = [[(-1.0) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
    with _disable_current_modes():  # a first call during `torch.export` would otherwise cache a FakeTensor
        return torch.tensor(signs, device=device)


@functools.cache
@torch.inference_mode(False)  # the cached tensor may later be saved for a backward pass
def _get_rotation_matrix(size: int, device: torch.device) -> Tensor:
    """Return the orthonormal Hadamard matrix."""
    with _disable_current_modes():  # as in `get_hadamard_matrix`
        return get_hadamard_matrix(size, device) * size**-0.5


@define_composite_operator()
def transform(x: Tensor, multiplier: Tensor | None, hadamard: int) -> Tensor:
    """Scale each channel, then rotate each block of channels. Returns a new float32 tensor shaped like `x`.

    Args:
        x: Float [num_tokens, width].
        multiplier: Float32 [width], or None.
        hadamard: The block size of the Hadamard rotation, a power of two that divides the width, or 0 for no rotation.
    """
    x = apply_scale(x, None) if multiplier is None else x.float() * multiplier
    if hadamard:
        blocks = x.contiguous().unflatten(-1, (-1, hadamard))
        x = (blocks @ _get_rotation_matrix(hadamard, x.device)).flatten(-2)
    return x


@define_composite_operator()
def dynamic_scale(x: Tensor, groups: int, dtype: torch.dtype) -> Tensor:
    """Return the float32 [num_tokens, groups] absmax scale for quantizing `x` ([num_tokens, width]) to `dtype`."""
    amax = x.unflatten(1, (groups, -1)).abs().amax(2)
    return get_element_type(dtype).compute_scale(amax)


@define_composite_operator()
def quantize(x: Tensor, scale: Tensor, zero_point: int, dtype: torch.dtype) -> Tensor:
    """Return `round(x * (1 / scale)) + zero_point` as [num_tokens, width], saturated to the 8-bit `dtype`."""
    return cast_output_(apply_scale(x, scale.reciprocal()), dtype, zero_point)


@define_composite_operator()
def dequantize(codes: Tensor, scale: Tensor | None, zero_point: int, dtype: torch.dtype) -> Tensor:
    """Return `(codes - zero_point) * scale` in the float `dtype`. `codes` is 8-bit [num_tokens, width]."""
    if zero_point != 0:
        codes = codes.float() - zero_point
    return apply_scale(codes, scale).to(dtype)


@define_composite_operator()
def quantize_blocks(x: Tensor, global_scale: Tensor | None, format: str) -> tuple[Tensor, Tensor]:
    """Quantize `x` with a dynamic scale for each group of each row.

    Args:
        x: Float [num_tokens, width].
        global_scale: Float32 [1] if the format has a global scale, or else None.
        format: A key of `FORMATS`.

    Returns:
        The packed values in the format's `storage_dtype`, and [num_tokens, num_groups] scales in its `scale_dtype`.
    """
    number_format = FORMATS[format].activation_format
    scales = number_format.compute_group_scales(number_format.compute_group_amax(x), global_scale)
    return number_format.pack_(x / number_format.expand_scales(scales, global_scale, x.shape)), scales


@define_composite_operator()
def dequantize_blocks(
    codes: Tensor,
    scales: Tensor,
    global_scale: Tensor | None,
    block: int,
    dtype: torch.dtype,
    zero_points: Tensor | None = None,
) -> Tensor:
    """Dequantize a matrix with group scales to [num_rows, width] in the float `dtype`.

    Args:
        codes: The packed values, [num_rows, width / pack_factor].
        scales: The stored scales, [num_rows, num_groups], or [ceil(num_rows / block), num_groups] for square groups.
        global_scale: Float32 [1] if the format has a global scale, or else None.
        block: The group size.
        dtype: The dtype of the result.
        zero_points: Int8, shaped like `scales`, and subtracted from the values before they are scaled.
    """
    values = upcast_input(codes)
    if zero_points is not None:
        values.sub_(expand_groups(zero_points, block, values.shape))
    float_scales = get_scale_type(scales.dtype).decode(scales, global_scale)
    return values.mul_(expand_groups(float_scales, block, values.shape)).to(dtype)


def _fake_quantize_rows(
    x: Tensor, dynamic: bool, dtype: torch.dtype, centered: bool, block: int, **_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    num_tokens, width = x.shape
    num_groups = math.ceil(width / block) if block else 1
    scale = x.new_empty(num_tokens if dynamic else 0, num_groups, dtype=torch.float32)
    norm_statistics = x.new_empty(num_tokens if centered else 0, 2, dtype=torch.float32)
    return x.new_empty(num_tokens, width, dtype=dtype), scale, norm_statistics


@define_kernel_operator(fake=_fake_quantize_rows)
def quantize_rows(
    x: Tensor,
    multiplier: Tensor | None,
    hadamard: int,
    dynamic: bool,
    zero_point: int,
    dtype: torch.dtype,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 0.0,
    centered: bool = False,
    block: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Fuse an optional `norm`, `transform` and quantization.

    Args:
        x: Float [num_tokens, width].
        multiplier, hadamard: As in `transform`. The reciprocal of a static scale is folded into `multiplier`.
        dynamic: Compute an absmax scale for each token, or for each group of each token.
        zero_point: Added to statically quantized INT8 values.
        dtype: The output dtype: 8-bit, or a float dtype to skip quantization.
        norm_weight, norm_bias, eps, centered: As in `norm`. If `norm_weight` is None, there is no RMSNorm.
        block: The group size of a dynamic scale; 0 is the whole row.

    Returns:
        The [num_tokens, width] output; the float32 [num_tokens, num_groups] scale, with no rows unless `dynamic`; and
        LayerNorm's float32 [num_tokens, 2] mean and rstd, with no rows unless `centered`.
    """
    norm_statistics = x.new_empty(0, 2, dtype=torch.float32)
    if centered:
        x, mean, rstd = torch.native_layer_norm(x.float(), x.shape[1:], norm_weight, norm_bias, eps)
        norm_statistics = torch.cat([mean, rstd], dim=1)
    elif norm_weight is not None:
        x = norm(x.float(), norm_weight, None, eps, False)
    x = transform(x, multiplier, hadamard)
    if not dynamic:
        return cast_output_(x, dtype, zero_point), x.new_empty(0, 1), norm_statistics
    scale = get_element_type(dtype).compute_scale(compute_group_amax(x, group_rows=1, group_size=block))
    x.mul_(expand_groups(scale.reciprocal(), block, x.shape))
    return cast_output_(x, dtype), scale, norm_statistics
