"""Building blocks of a tiled GEMM `a @ b.T`, with both operands row-major."""

import torch
import triton
import triton.language as tl

GROUP_SIZE_M = tl.constexpr(16)  # tile rows that are scheduled together, so that their shared weights stay in L2
TMA_ALIGNMENT = 16  # bytes, of a tensor descriptor's base address and row stride


def get_accumulator_dtype(a: torch.Tensor) -> tl.dtype:
    return tl.int32 if a.dtype == torch.int8 else tl.float32


@triton.jit
def get_tile_offsets(
    tile_id: tl.tensor, num_pid_m: tl.tensor, num_pid_n: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the first row and first column of output tile `tile_id`, in grouped order."""
    first_pid_m = tile_id // (GROUP_SIZE_M * num_pid_n) * GROUP_SIZE_M
    index_in_group = tile_id - first_pid_m * num_pid_n
    group_size_m = tl.minimum(num_pid_m - first_pid_m, GROUP_SIZE_M)
    m_offset = (first_pid_m + index_in_group % group_size_m) * BLOCK_M
    n_offset = index_in_group // group_size_m * BLOCK_N
    return m_offset, n_offset


@triton.jit
def load_tile(
    ptr_or_desc: tl.tensor,  # row-major [num_rows, K]; a tensor descriptor if USE_TMA
    row_offset: tl.tensor,
    k_offset: tl.tensor,
    num_rows: tl.tensor,
    K: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_TMA: tl.constexpr,
) -> tl.tensor:
    """Load a [BLOCK_ROWS, BLOCK_K] tile, with zeros outside the matrix."""
    if USE_TMA:
        tile = ptr_or_desc.load([row_offset, k_offset])
    else:
        offs_row = row_offset + tl.arange(0, BLOCK_ROWS)
        offs_k = k_offset + tl.arange(0, BLOCK_K)
        mask = (offs_row < num_rows)[:, None] & ((offs_k < K) | (K % BLOCK_K == 0))[None, :]
        tile = tl.load(ptr_or_desc + offs_row.to(tl.int64)[:, None] * K + offs_k[None, :], mask=mask, other=0.0)
    return tile


@triton.jit
def accumulate_dot(acc: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Return `acc + a @ b.T`. An 8-bit `b` is upcast if `a` is a wider float type."""
    if a.dtype.is_fp8():
        # Hopper accumulates FP8 with reduced precision, so each K block's partial sum is added in float32.
        acc = tl.dot(a, b.T, acc, max_num_imprecise_acc=a.shape[1])
    else:
        acc = tl.dot(a, b.to(a.dtype).T, acc, out_dtype=acc.dtype)
    return acc
