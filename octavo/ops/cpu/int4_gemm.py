"""The CPU kernel of `linear_w4a16`. This is the only module that calls PyTorch's private INT4 operators.

PyTorch vectorizes its INT4 GEMM only for bfloat16, so it rounds the input, the scales and the accumulator to that
dtype. That error is about 0.3 %, against about 10 % from quantizing the weights. The kernel unpacks the weights again
for every four rows, so larger inputs are faster with weights that are dequantized once, a block at a time.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.ops.cpu.int8_gemm import has_avx2
from octavo.ops.cpu.prepack_cache import PrepackCache
from octavo.ops.element_types import INT4_OFFSET
from octavo.ops.reference.linear import apply_w4a16_epilogue_, linear_w4a16
from octavo.ops.registry import register_kernel

MAX_NATIVE_ROWS = 24  # on AVX2, both methods take the same time near this M
NATIVE_N_MULTIPLE = 16
MIN_GROUP_SIZE = 32
DEQUANTIZED_BLOCK_ELEMENTS = 2**21  # a float32 block stays in the last-level cache


def _unpack_nibbles(weight: Tensor) -> Tensor:
    """Compute `unpack_nibbles` without its strided writes, by spreading each byte over a 16-bit word."""
    words = weight.short()
    return words.bitwise_or_(words << 4).bitwise_and_(0x0F0F).view(torch.uint8)


class _NativeWeight(NamedTuple):
    """The operands of PyTorch's kernel, in which a weight is `(value - INT4_OFFSET) * scale + offset`."""

    packed: Tensor
    group_size: int
    scales_and_offsets: Tensor  # bfloat16 [num_groups, N, 2]


def _split_groups(weight: Tensor, scales: Tensor, zero_points: Tensor | None, group_size: int) -> tuple[Tensor, Tensor]:
    """Return float32 [N, num_groups] scales and zero points, for smaller groups if `group_size` does not divide K."""
    float_zero_points = torch.full_like(scales, INT4_OFFSET) if zero_points is None else zero_points.float()
    in_features = 2 * weight.shape[1]
    if in_features % group_size == 0:
        return scales, float_zero_points
    group_indices = torch.arange(0, in_features, math.gcd(in_features, group_size)) // group_size
    return scales[:, group_indices], float_zero_points[:, group_indices]


def _prepack_weight(weight: Tensor, scales: Tensor, zero_points: Tensor | None, group_size: int) -> _NativeWeight:
    values = _unpack_nibbles(weight).int()
    scales, zero_points = _split_groups(weight, scales, zero_points, group_size)
    offsets = (INT4_OFFSET - zero_points) * scales
    return _NativeWeight(
        packed=torch.ops.aten._convert_weight_to_int4pack_for_cpu(values, innerKTiles=1),
        group_size=values.shape[1] // scales.shape[1],
        scales_and_offsets=torch.stack([scales.T, offsets.T], dim=2).bfloat16().contiguous(),
    )


_NATIVE_WEIGHTS = PrepackCache(_prepack_weight)


def _compute_native_gemm(x: Tensor, weight: _NativeWeight) -> Tensor:
    output = torch.ops.aten._weight_int4pack_mm_for_cpu.default(
        x.bfloat16().contiguous(), weight.packed, weight.group_size, weight.scales_and_offsets
    )
    return output.float()


def _compute_dequantized_gemm(x: Tensor, weight: Tensor, scales: Tensor, zero_points: Tensor) -> Tensor:
    """Multiply in float32. `scales` and `zero_points` are the results of `_split_groups`."""
    x = x.float()
    output = x.new_empty(len(x), len(weight))
    block_rows = max(DEQUANTIZED_BLOCK_ELEMENTS // x.shape[1], 1)
    for start in range(0, len(weight), block_rows):
        rows = slice(start, start + block_rows)
        groups = _unpack_nibbles(weight[rows]).float().unflatten(1, (scales.shape[1], -1))
        groups.sub_(zero_points[rows, :, None]).mul_(scales[rows, :, None])
        torch.mm(x, groups.flatten(1).T, out=output[:, rows])
    return output


def _can_implement(x: Tensor, weight: Tensor, group_size: int, **_: Any) -> bool:
    has_aligned_groups = math.gcd(x.shape[1], group_size) % MIN_GROUP_SIZE == 0
    return has_avx2() and has_aligned_groups and len(weight) % NATIVE_N_MULTIPLE == 0


@register_kernel(linear_w4a16, "cpu", can_implement=_can_implement)
def compute_int4_linear(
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
    """See `linear_w4a16`. The first call with few rows prepacks a copy of `weight`, which is also 4-bit."""
    if 0 < len(x) <= MAX_NATIVE_ROWS:
        output = _compute_native_gemm(x, _NATIVE_WEIGHTS.get_prepacked(weight, scales, zero_points, group_size))
    else:
        scales, zero_points = _split_groups(weight, scales, zero_points, group_size)
        output = _compute_dequantized_gemm(x, weight, scales, zero_points)
    return apply_w4a16_epilogue_(output, bias, activation, gated, residual).to(x.dtype)
