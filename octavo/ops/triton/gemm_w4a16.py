"""`ops.linear_w4a16`: selects an INT4 kernel by the number of rows, and launches it."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from octavo import ops
from octavo.ops.dispatch import are_experimental_kernels_enabled
from octavo.ops.registry import register_kernel
from octavo.ops.triton import gemm
from octavo.ops.triton.device import get_device_properties
from octavo.ops.triton.gemm_epilogue import Epilogue
from octavo.ops.triton.gemm_w4a16_kernels import dequantize_int4_kernel, gemm_w4a16_kernel, gemv_w4a16_kernel

MIN_BLOCK_M = 8
MAX_GEMV_ROWS = 16
MAX_FUSED_ROWS = 512  # above it, the weight is dequantized once instead of once per tile row
DEQUANTIZE_BLOCK_N = 64


class Int4Weights(NamedTuple):
    """See `ops.linear_w4a16`. In a kernel, each field is a pointer."""

    packed: Tensor
    scales: Tensor
    zero_points: Tensor | None


class W4A16Config(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int


def select_w4a16_config(M: int, group_size: int) -> W4A16Config:
    block_m = max(MIN_BLOCK_M, min(triton.next_power_of_2(M), 128))
    if M <= MAX_GEMV_ROWS:
        return W4A16Config(block_m, block_n=32, block_k=512, num_warps=4, num_stages=4)
    return W4A16Config(block_m, block_n=64, block_k=min(group_size, 64), num_warps=4, num_stages=4)


def _dequantize_weight(weights: Int4Weights, K: int, group_size: int, dtype: torch.dtype) -> Tensor:
    N = weights.packed.shape[0]
    out = weights.packed.new_empty(N, K, dtype=dtype)
    dequantize_int4_kernel[(triton.cdiv(K, group_size), triton.cdiv(N, DEQUANTIZE_BLOCK_N))](
        weights=weights, out_ptr=out, N=N, K=K, GROUP_SIZE=group_size, BLOCK_N=DEQUANTIZE_BLOCK_N
    )
    return out


def _can_implement(x: Tensor, **_: Any) -> bool:
    return are_experimental_kernels_enabled() and x.dtype in (torch.bfloat16, torch.float16)


@register_kernel(ops.linear_w4a16, "cuda", can_implement=_can_implement)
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
    """See `ops.linear_w4a16` for the arguments."""
    M, K = x.shape
    N = weight.shape[0]
    weights = Int4Weights(weight, scales, zero_points)
    if M > MAX_FUSED_ROWS:
        return gemm.linear(
            x,
            row_scale=None,
            weight=_dequantize_weight(weights, K, group_size, x.dtype),
            column_scale=None,
            bias=bias,
            dtype=x.dtype,
            activation=activation,
            gated=gated,
            residual=residual,
        )

    config = select_w4a16_config(M, group_size)
    kernel = gemv_w4a16_kernel if M <= MAX_GEMV_ROWS else gemm_w4a16_kernel
    out = x.new_empty(M, N // 2 if gated else N)
    kernel[(triton.cdiv(M, config.block_m) * triton.cdiv(N, config.block_n),)](
        x_ptr=x.contiguous(),
        weights=weights,
        out_ptr=out,
        residual_ptr=None if residual is None else residual.contiguous(),
        epilogue=Epilogue(bias=bias),
        M=M,
        N=N,
        K=K,
        GROUP_SIZE=group_size,
        ACTIVATION=activation,
        GATED=gated,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        NUM_STAGES=config.num_stages,
        num_warps=config.num_warps,
        launch_pdl=get_device_properties(x.device).is_hopper_class,
    )
    return out
