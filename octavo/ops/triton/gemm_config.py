"""GEMM kernel configurations. They were measured on an H100 and are fixed, so nothing is autotuned at run time."""

import math
from typing import NamedTuple

import triton

from octavo.ops.formats import FP8_BLOCK

MIN_K_FOR_WIDE_TILES = 4096
MAX_WIDE_TILE_OVERHEAD = 1.1  # tolerated growth of the rounded-up wave count


class GemmConfig(NamedTuple):
    block_m: int
    block_n: int
    block_k_bytes: int
    num_warps: int
    num_stages: int
    ctas_per_sm: int | None = None  # a persistent kernel that uses TMA; None launches one program per tile
    flatten: bool = False  # load the next tile's operands during this tile's epilogue
    epilogue_subtile: bool = False  # run the epilogue on half a tile at a time, in half the shared memory


def select_gemm_config(M: int, N: int, K: int, *, num_sms: int, can_use_tma: bool, has_residual: bool) -> GemmConfig:
    """Return the configuration of an [M, K] x [N, K] GEMM with per-row and per-column scales."""
    if M <= 16 and N <= 4096:
        return GemmConfig(16, 32, 512, num_warps=4, num_stages=4)
    if M <= 16:
        return GemmConfig(16, 32, 256, num_warps=2, num_stages=5)
    if M <= 64:
        return GemmConfig(triton.next_power_of_2(M), 32, 256, num_warps=4, num_stages=4)
    if not can_use_tma:
        return GemmConfig(128, 128, 128, num_warps=4, num_stages=3)

    num_waves = triton.cdiv(M, 128) * triton.cdiv(N, 128) / num_sms  # of 128 x 128 tiles
    if num_waves <= 0.25:
        return GemmConfig(64, 64, 256, num_warps=4, num_stages=5, ctas_per_sm=1)
    if num_waves <= 0.5:
        return GemmConfig(64, 128, 128, num_warps=4, num_stages=6, ctas_per_sm=1)
    if num_waves <= 1:
        return GemmConfig(128, 128, 128, num_warps=4, num_stages=5, ctas_per_sm=1)
    # Wide tiles load the fewest bytes. Two square tiles per SM overlap each other's epilogue, which matters at small K.
    wide_tiles_fill_waves = 2 * math.ceil(num_waves / 2) < MAX_WIDE_TILE_OVERHEAD * math.ceil(num_waves)
    if K >= MIN_K_FOR_WIDE_TILES and wide_tiles_fill_waves:
        return GemmConfig(128, 256, 128, num_warps=8, num_stages=3, ctas_per_sm=1, flatten=True, epilogue_subtile=True)
    return GemmConfig(
        128, 128, 128, num_warps=4, num_stages=3, ctas_per_sm=2, flatten=not has_residual, epilogue_subtile=True
    )


def adapt_to_block_scales(config: GemmConfig) -> GemmConfig:
    """Adapt `config` to block-scaled FP8, whose second accumulator leaves registers for half the tile."""
    return GemmConfig(
        block_m=min(config.block_m, 64),
        block_n=min(config.block_n, 128),
        block_k_bytes=FP8_BLOCK.group_size,
        num_warps=4,
        num_stages=4,
        ctas_per_sm=None if config.ctas_per_sm is None else 2,
    )
