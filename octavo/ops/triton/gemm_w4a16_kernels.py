"""Kernels for 16-bit activations and group-quantized INT4 weights, which they unpack in registers."""

import triton
import triton.language as tl

from octavo.ops.triton.gemm_epilogue import store_output_tile
from octavo.ops.triton.tiles import get_tile_offsets, load_tile
from octavo.ops.triton.utils import IS_INTERPRETER, launch_next_kernel, wait_for_previous_kernel

SYMMETRIC_ZERO_POINT = tl.constexpr(8)
# A nibble in the mantissa of the bfloat16 number 128 (0x4300) reads as 128 + nibble, so unpacking needs no `cvt`.
NIBBLE_BIAS = tl.constexpr(128)
# Turns each of four bytes into the bfloat16 pair (128 + low nibble, 128 + high nibble).
UNPACK_BFLOAT16_ASM = tl.constexpr("""{
    .reg .b32 high;
    shr.u32 high, $4, 4;
    prmt.b32 $0, $4, high, 0x0400;
    prmt.b32 $1, $4, high, 0x0501;
    prmt.b32 $2, $4, high, 0x0602;
    prmt.b32 $3, $4, high, 0x0703;
    lop3.b32 $0, $0, 0x000f000f, 0x43004300, 0xea;
    lop3.b32 $1, $1, 0x000f000f, 0x43004300, 0xea;
    lop3.b32 $2, $2, 0x000f000f, 0x43004300, 0xea;
    lop3.b32 $3, $3, 0x000f000f, 0x43004300, 0xea;
}""")
# Subtracts 128 + the zero point $2 from a bfloat16 pair. It is an FMA because Ampere has no bfloat16 subtraction.
SUBTRACT_ZERO_POINT_ASM = tl.constexpr("""{
    .reg .b32 ones, negated;
    mov.b32 ones, 0x3f803f80;
    mad.lo.u32 negated, $2, 0x00010001, 0xc300c300;
    fma.rn.bf16x2 $0, $1, ones, negated;
}""")
BFLOAT16_ONES_ASM = tl.constexpr("mov.b32 $0, 0x3f803f80; mov.b32 $1, 0x3f803f80;")


@triton.jit
def _load_zero_points(zero_point_ptr: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if zero_point_ptr is None:
        zero_points = tl.full(offsets.shape, SYMMETRIC_ZERO_POINT, tl.int32)
    else:
        # Triton pipelines only loads of at least 4 bytes, so this loads the aligned word around each byte.
        words = tl.load(zero_point_ptr.to(tl.pointer_type(tl.int32)) + (offsets >> 2), mask=mask, other=0)
        zero_points = words >> (offsets & 3) * 8 & 15
    return zero_points


@triton.jit
def _unpack_int4(packed: tl.tensor, zero_points: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return each nibble of uint8 `packed` as `dtype`, with (low, high) along a new last axis.

    The result is `nibble - zero_points`, or the cheaper `nibble + NIBBLE_BIAS` if `zero_points` is None.
    """
    if dtype == tl.bfloat16 and not IS_INTERPRETER:
        pairs = tl.inline_asm_elementwise(
            UNPACK_BFLOAT16_ASM, "=&r,=&r,=&r,=&r,r", [packed], dtype=tl.int32, is_pure=True, pack=4
        )
        if zero_points is not None:
            pairs = tl.inline_asm_elementwise(
                SUBTRACT_ZERO_POINT_ASM, "=r,r,r", [pairs, zero_points], dtype=tl.int32, is_pure=True, pack=1
            )
        low = pairs.to(tl.int16).to(dtype, bitcast=True)
        high = (pairs >> 16).to(tl.int16).to(dtype, bitcast=True)
    else:
        offset = NIBBLE_BIAS if zero_points is None else -zero_points
        low = ((packed & 15).to(tl.int32) + offset).to(dtype)
        high = ((packed >> 4).to(tl.int32) + offset).to(dtype)
    return tl.join(low, high)


@triton.jit
def _create_ones_like(packed: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return ones shaped like unpacked `packed`. Deriving them from it gives them the weights' MMA operand layout."""
    if IS_INTERPRETER:
        ones = tl.full(packed.shape, 1, dtype)
    else:
        ones = tl.inline_asm_elementwise(
            BFLOAT16_ONES_ASM, "=r,=r,r", [packed], dtype=tl.bfloat16, is_pure=True, pack=4
        ).to(dtype)
    return tl.join(ones, ones)


@triton.jit
def _dequantize_tile(
    weights: tl.tuple,
    n_offset: tl.tensor,
    k_offset: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,  # divides GROUP_SIZE
    dtype: tl.constexpr,
) -> tl.tensor:
    """Load a [BLOCK_N, BLOCK_K] tile of the weight as `dtype`."""
    offs_n = n_offset + tl.arange(0, BLOCK_N)[:, None]
    offs_group = offs_n * tl.cdiv(K, GROUP_SIZE) + k_offset // GROUP_SIZE
    packed = load_tile(weights.packed, n_offset, k_offset // 2, N, K // 2, BLOCK_N, BLOCK_K // 2, USE_TMA=False)
    zero_points = _load_zero_points(weights.zero_points, offs_group, offs_n < N)
    scales = tl.load(weights.scales + offs_group, mask=offs_n < N, other=0.0)
    return tl.reshape(_unpack_int4(packed, zero_points, dtype), (BLOCK_N, BLOCK_K)) * scales.to(dtype)


@triton.jit(do_not_specialize=["M"])
def gemv_w4a16_kernel(
    x_ptr: tl.tensor,
    weights: tl.tuple,
    out_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    epilogue: tl.tuple,
    M: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    """The GEMM for M <= BLOCK_M. Groups are the batch axis of its dot, which splits K among the program's warps."""
    BLOCK_GROUPS: tl.constexpr = BLOCK_K // GROUP_SIZE
    n_offset = tl.program_id(0) * BLOCK_N
    offs_n = n_offset + tl.arange(0, BLOCK_N)[None, :, None]
    offs_m = tl.arange(0, BLOCK_M)[None, None, :]
    n_mask = (offs_n < N) | (N % BLOCK_N == 0)
    launch_next_kernel()
    wait_for_previous_kernel()

    acc = tl.zeros((BLOCK_GROUPS, BLOCK_N, BLOCK_M), tl.float32)
    for block_index in tl.range(0, (K + BLOCK_K - 1) // BLOCK_K, num_stages=NUM_STAGES):
        groups = block_index * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)[:, None, None]
        offs_byte = groups * (GROUP_SIZE // 2) + tl.arange(0, GROUP_SIZE // 2)[None, None, :]
        offs_k = groups * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :, None]
        offs_group = offs_n * tl.cdiv(K, GROUP_SIZE) + groups
        weight_mask = n_mask & ((offs_byte < K // 2) | (K % BLOCK_K == 0))
        x_mask = (offs_m < M) & ((offs_k < K) | (K % BLOCK_K == 0))
        group_mask = n_mask & ((groups < tl.cdiv(K, GROUP_SIZE)) | (K % BLOCK_K == 0))
        packed = tl.load(weights.packed + offs_n * (K // 2) + offs_byte, mask=weight_mask, other=0)
        x = tl.load(x_ptr + offs_m * K + offs_k, mask=x_mask, other=0.0)
        scales = tl.load(weights.scales + offs_group, mask=group_mask, other=0.0)
        zero_points = _load_zero_points(weights.zero_points, offs_group, group_mask)
        biased = tl.reshape(_unpack_int4(packed, None, x.dtype), (BLOCK_GROUPS, BLOCK_N, GROUP_SIZE))
        # A second dot sums each group of x, which applies the bias and zero point per group instead of per weight.
        x_sum = tl.dot(tl.reshape(_create_ones_like(packed, x.dtype), biased.shape), x)
        acc += (tl.dot(biased, x) - x_sum * (zero_points + NIBBLE_BIAS).to(tl.float32)) * scales
    store_output_tile(
        tl.sum(acc, 0).T, 0, n_offset, out_ptr, residual_ptr, epilogue, 0, M, N, ACTIVATION, GATED, USE_TMA=False
    )


@triton.jit(do_not_specialize=["M"])
def gemm_w4a16_kernel(
    x_ptr: tl.tensor,
    weights: tl.tuple,
    out_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    epilogue: tl.tuple,
    M: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    """A tiled GEMM that computes the transposed output, because only an MMA's left operand can come from registers."""
    m_offset, n_offset = get_tile_offsets(tl.program_id(0), tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N), BLOCK_M, BLOCK_N)
    wait_for_previous_kernel()
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for k_offset in tl.range(0, K, BLOCK_K, num_stages=NUM_STAGES):
        x = load_tile(x_ptr, m_offset, k_offset, M, K, BLOCK_M, BLOCK_K, USE_TMA=False)
        weight = _dequantize_tile(weights, n_offset, k_offset, N, K, GROUP_SIZE, BLOCK_N, BLOCK_K, x.dtype)
        acc = tl.dot(weight, x.T, acc)
    store_output_tile(
        acc.T, m_offset, n_offset, out_ptr, residual_ptr, epilogue, 0, M, N, ACTIVATION, GATED, USE_TMA=False
    )


@triton.jit
def dequantize_int4_kernel(
    weights: tl.tuple,
    out_ptr: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Write one group of BLOCK_N rows of the 16-bit [N, K] weight. Grid: (num_groups, cdiv(N, BLOCK_N))."""
    k_offset = tl.program_id(0) * GROUP_SIZE
    n_offset = tl.program_id(1) * BLOCK_N
    offs_n = n_offset + tl.arange(0, BLOCK_N)[:, None]
    offs_k = k_offset + tl.arange(0, GROUP_SIZE)[None, :]
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    weight = _dequantize_tile(weights, n_offset, k_offset, N, K, GROUP_SIZE, BLOCK_N, GROUP_SIZE, dtype)
    tl.store(out_ptr + offs_n.to(tl.int64) * K + offs_k, weight, mask=(offs_n < N) & (offs_k < K))
