"""`ops.quantize_rows`: norm, smoothing, Hadamard rotation and quantization, in one pass over each row."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo import ops
from octavo.ops.reference.quantize import get_hadamard_matrix
from octavo.ops.registry import register_kernel
from octavo.ops.triton.device import DeviceProperties, get_device_properties
from octavo.ops.triton.utils import compute_scale, quantize, wait_for_previous_kernel

FLOAT16_MAX = tl.constexpr(65504.0)
DEFAULT_CHUNK_SIZE = 64
ROTATION_TILE_ELEMENTS = 4096  # the rotation is a dot of at least 64 chunks
ELEMENTS_PER_WARP = 1024
ELEMENTS_PER_SM = 16384


@triton.jit
def _sum_rows(x: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(x, 2), 1)[:, None, None]


@triton.jit(do_not_specialize=["num_rows", "zero_point"])
def norm_quantize_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,  # output; None for a static scale
    mean_rstd_ptr: tl.tensor,  # output; None except for LayerNorm
    norm_weight_ptr: tl.tensor,  # None skips the norm
    norm_bias_ptr: tl.tensor,
    multiplier_ptr: tl.tensor,
    hadamard_ptr: tl.tensor,  # [CHUNK_SIZE, CHUNK_SIZE] of +1 and -1; None skips the rotation
    num_rows: tl.tensor,
    x_row_stride: tl.tensor,
    eps: tl.tensor,
    zero_point: tl.tensor,
    NUM_COLS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    NUM_CHUNKS: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,  # columns per dynamic scale; 0 is the whole row
    NUM_STAGES: tl.constexpr,
) -> None:
    """Process BLOCK_M rows at a time. A row is held as [NUM_CHUNKS, CHUNK_SIZE], so its rotation is one dot."""
    out_dtype: tl.constexpr = out_ptr.dtype.element_ty
    offs_chunk = tl.arange(0, CHUNK_SIZE)
    cols = (tl.arange(0, NUM_CHUNKS)[:, None] * CHUNK_SIZE + offs_chunk[None, :])[None]
    col_mask = (cols < NUM_COLS) | (NUM_CHUNKS * CHUNK_SIZE == NUM_COLS)
    if norm_weight_ptr is not None:
        norm_weight = tl.load(norm_weight_ptr + cols, mask=col_mask, other=0.0)
    if norm_bias_ptr is not None:
        norm_bias = tl.load(norm_bias_ptr + cols, mask=col_mask, other=0.0)
    if multiplier_ptr is not None:
        multiplier = tl.load(multiplier_ptr + cols, mask=col_mask, other=0.0)
    if hadamard_ptr is not None:
        hadamard = tl.load(hadamard_ptr + offs_chunk[:, None] * CHUNK_SIZE + offs_chunk[None, :]).to(tl.float16)
    wait_for_previous_kernel()

    row_step = tl.num_programs(0) * BLOCK_M
    for row_offset in tl.range(tl.program_id(0) * BLOCK_M, num_rows, row_step, num_stages=NUM_STAGES):
        rows = (row_offset + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None, None]
        row_mask = rows < num_rows
        mask = col_mask & row_mask
        x = tl.load(x_ptr + rows * x_row_stride + cols, mask=mask, other=0.0).to(tl.float32)
        if norm_weight_ptr is not None:
            if mean_rstd_ptr is not None:
                mean = _sum_rows(x) / NUM_COLS
                x = tl.where(col_mask, x - mean, 0.0)
            rstd = tl.rsqrt(_sum_rows(x * x) / NUM_COLS + eps)
            x = x * rstd * norm_weight
            if norm_bias_ptr is not None:
                x += norm_bias
            if mean_rstd_ptr is not None:
                tl.store(mean_rstd_ptr + 2 * rows, mean, mask=row_mask)
                tl.store(mean_rstd_ptr + 2 * rows + 1, rstd, mask=row_mask)
        if multiplier_ptr is not None:
            x *= multiplier
        if hadamard_ptr is not None:
            # float16 is far more precise than 8 bits. The clamp keeps a large outlier from becoming infinite.
            clamped = tl.clamp(x * CHUNK_SIZE**-0.5, -FLOAT16_MAX, FLOAT16_MAX)
            chunks = tl.reshape(clamped, (BLOCK_M * NUM_CHUNKS, CHUNK_SIZE)).to(tl.float16)
            x = tl.reshape(tl.dot(chunks, hadamard), (BLOCK_M, NUM_CHUNKS, CHUNK_SIZE))
        if GROUP_SIZE:
            groups = tl.reshape(x, (BLOCK_M, NUM_CHUNKS * CHUNK_SIZE // GROUP_SIZE, GROUP_SIZE))
            scale = compute_scale(tl.max(tl.abs(groups), 2)[:, :, None], out_dtype)
            offs_group = tl.arange(0, groups.shape[1])[None, :, None]
            scale_ptrs = scale_ptr + rows * tl.cdiv(NUM_COLS, GROUP_SIZE) + offs_group
            tl.store(scale_ptrs, scale, mask=row_mask & (offs_group * GROUP_SIZE < NUM_COLS))
            x = tl.reshape(groups * (1 / scale), x.shape)
        elif scale_ptr is not None:
            scale = compute_scale(tl.max(tl.max(tl.abs(x), 2), 1)[:, None, None], out_dtype)
            tl.store(scale_ptr + rows, scale, mask=row_mask)
            x *= 1 / scale
        tl.store(out_ptr + rows * NUM_COLS + cols, quantize(x, zero_point, out_dtype), mask=mask)


class NormQuantizeConfig(NamedTuple):
    block_m: int
    num_programs: int
    num_warps: int
    num_stages: int


def _select_config(x: Tensor, padded_cols: int, has_rotation: bool, properties: DeviceProperties) -> NormQuantizeConfig:
    num_rows = x.shape[0]
    block_m = max(1, ROTATION_TILE_ELEMENTS // padded_cols) if has_rotation else 1
    tile_elements = block_m * padded_cols
    ctas_per_sm = max(1, min(ELEMENTS_PER_SM // tile_elements, 16))
    # Pipelining needs further rows to load, and shared memory to hold them.
    max_pipelined_row_bytes = 32768 if properties.is_hopper_class else 8192
    is_pipelined = num_rows > properties.num_sms and padded_cols * x.itemsize <= max_pipelined_row_bytes
    return NormQuantizeConfig(
        block_m=block_m,
        num_programs=min(triton.cdiv(num_rows, block_m), ctas_per_sm * properties.num_sms),
        num_warps=max(4, min(tile_elements // ELEMENTS_PER_WARP, 16)),
        num_stages=3 if is_pipelined else 1,
    )


@register_kernel(ops.quantize_rows, "cuda")
def quantize_rows(
    x: Tensor,
    multiplier: Tensor | None,
    hadamard_size: int,
    dynamic: bool,
    zero_point: int,
    dtype: torch.dtype,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 0.0,
    is_layer_norm: bool = False,
    group_size: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Launch `norm_quantize_kernel`. See `ops.quantize_rows` for the arguments."""
    num_rows, num_cols = x.shape
    properties = get_device_properties(x.device)
    out = x.new_empty(num_rows, num_cols, dtype=dtype)
    num_groups = triton.cdiv(num_cols, group_size or num_cols)
    scale = x.new_empty(num_rows if dynamic else 0, num_groups, dtype=torch.float32)
    mean_rstd = x.new_empty(num_rows if is_layer_norm else 0, 2, dtype=torch.float32)
    chunk_size = hadamard_size or DEFAULT_CHUNK_SIZE
    padded_cols = max(triton.next_power_of_2(num_cols), group_size, DEFAULT_CHUNK_SIZE)
    config = _select_config(x, padded_cols, hadamard_size > 0, properties)
    norm_quantize_kernel[(config.num_programs,)](
        x_ptr=x,
        out_ptr=out,
        scale_ptr=scale if dynamic else None,
        mean_rstd_ptr=mean_rstd if is_layer_norm else None,
        norm_weight_ptr=norm_weight,
        norm_bias_ptr=norm_bias,
        multiplier_ptr=multiplier,
        hadamard_ptr=get_hadamard_matrix(hadamard_size, x.device) if hadamard_size else None,
        num_rows=num_rows,
        x_row_stride=x.stride(0),
        eps=eps,
        zero_point=zero_point,
        NUM_COLS=num_cols,
        BLOCK_M=config.block_m,
        NUM_CHUNKS=padded_cols // chunk_size,
        CHUNK_SIZE=chunk_size,
        GROUP_SIZE=group_size,
        NUM_STAGES=config.num_stages,
        num_warps=config.num_warps,
        launch_pdl=properties.is_hopper_class,
    )
    return out, scale, mean_rstd
