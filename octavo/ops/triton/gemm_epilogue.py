"""The elementwise operations that `ops.linear` fuses after its GEMM. Every GEMM kernel uses these functions."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from octavo.ops.triton.utils import apply_activation, quantize


class Epilogue(NamedTuple):
    """The float32 vectors of the epilogue; None skips that operation. In a kernel, each field is a pointer."""

    row_scale: Tensor | None = None  # [M, 1]
    column_scale: Tensor | None = None  # [N]
    bias: Tensor | None = None  # [N]
    residual_mean_rstd: Tensor | None = None  # [M, 2], to apply LayerNorm to the residual
    residual_norm_weight: Tensor | None = None  # [N]
    output_multiplier: Tensor | None = None  # [output width], the reciprocal of a static output scale


@triton.jit
def rescale_accumulator(
    acc: tl.tensor, offs_m: tl.tensor, offs_n: tl.tensor, epilogue: tl.tuple, M: tl.tensor, N: tl.constexpr
) -> tl.tensor:
    """Apply the column scale, the row scale and the bias to the tile at rows `offs_m` and columns `offs_n`."""
    if epilogue.column_scale is not None:
        acc = acc.to(tl.float32) * tl.load(epilogue.column_scale + offs_n, mask=offs_n < N)[None, :]
    if epilogue.row_scale is not None:
        acc *= tl.load(epilogue.row_scale + offs_m, mask=offs_m < M)[:, None]
    if epilogue.bias is not None:
        acc += tl.load(epilogue.bias + offs_n, mask=offs_n < N)[None, :]
    return acc


@triton.jit
def activate_tile(x: tl.tensor, ACTIVATION: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """Apply the activation, if any. With GATED, columns alternate between gate and up, and the width is halved."""
    if GATED:
        gate, up = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
        x = apply_activation(gate, ACTIVATION) * up
    elif ACTIVATION != "":
        x = apply_activation(x, ACTIVATION)
    return x


@triton.jit
def normalize_residual(
    residual: tl.tensor, offs_m: tl.tensor, offs_n: tl.tensor, epilogue: tl.tuple, M: tl.tensor, N: tl.constexpr
) -> tl.tensor:
    """Upcast a residual tile to float32, and apply its LayerNorm if it has one. The norm's bias is in `bias`."""
    residual = residual.to(tl.float32)
    if epilogue.residual_mean_rstd is not None:
        mean = tl.load(epilogue.residual_mean_rstd + 2 * offs_m, mask=offs_m < M)
        rstd = tl.load(epilogue.residual_mean_rstd + 2 * offs_m + 1, mask=offs_m < M)
        residual = residual * rstd[:, None] - (mean * rstd)[:, None]
        residual *= tl.load(epilogue.residual_norm_weight + offs_n, mask=offs_n < N)[None, :]
    return residual


@triton.jit
def quantize_output(
    x: tl.tensor, offs_n: tl.tensor, epilogue: tl.tuple, zero_point: tl.tensor, N: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """Apply the output multiplier, if any, and round to `dtype`. `offs_n` and N refer to output columns."""
    if epilogue.output_multiplier is not None:
        x *= tl.load(epilogue.output_multiplier + offs_n, mask=offs_n < N)[None, :]
    return quantize(x, zero_point, dtype)


@triton.jit
def store_output_tile(
    acc: tl.tensor,
    m_offset: tl.tensor,
    n_offset: tl.tensor,
    out: tl.tensor,  # `out` and `residual` are tensor descriptors if USE_TMA, and pointers otherwise
    residual: tl.tensor,
    epilogue: tl.tuple,
    zero_point: tl.tensor,
    M: tl.tensor,
    N: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    USE_TMA: tl.constexpr,
) -> None:
    """Run the whole epilogue on the accumulator tile at (`m_offset`, `n_offset`), and store the result."""
    offs_m = m_offset + tl.arange(0, acc.shape[0])
    x = rescale_accumulator(acc, offs_m, n_offset + tl.arange(0, acc.shape[1]), epilogue, M, N)
    x = activate_tile(x, ACTIVATION, GATED)

    OUT_N: tl.constexpr = N // 2 if GATED else N
    out_n_offset = n_offset // 2 if GATED else n_offset
    offs_n = out_n_offset + tl.arange(0, x.shape[1])
    offsets = offs_m.to(tl.int64)[:, None] * OUT_N + offs_n[None, :]
    mask = (offs_m < M)[:, None] & (offs_n < OUT_N)[None, :]
    if residual is not None:
        residual_tile = residual.load([m_offset, out_n_offset]) if USE_TMA else tl.load(residual + offsets, mask=mask)
        x += normalize_residual(residual_tile, offs_m, offs_n, epilogue, M, OUT_N)
    if USE_TMA:
        out.store([m_offset, out_n_offset], quantize_output(x, offs_n, epilogue, zero_point, OUT_N, out.dtype))
    else:
        x = quantize_output(x, offs_n, epilogue, zero_point, OUT_N, out.dtype.element_ty)
        tl.store(out + offsets, x, mask=mask)
