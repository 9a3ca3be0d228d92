"""The GEMM of 8-bit weights with INT8, FP8 or float activations: `ops.linear` and `ops.matmul`."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from octavo import ops
from octavo.ops.registry import register_kernel
from octavo.ops.triton.device import get_device_properties
from octavo.ops.triton.gemm_config import adapt_to_block_scales, select_gemm_config
from octavo.ops.triton.gemm_epilogue import Epilogue, store_output_tile
from octavo.ops.triton.tiles import TMA_ALIGNMENT, accumulate_dot, get_accumulator_dtype, get_tile_offsets, load_tile
from octavo.ops.triton.utils import launch_next_kernel, wait_for_previous_kernel


@triton.jit
def _load_block_scales(
    scale_ptr: tl.tensor,  # [num_rows, cdiv(K, BLOCK_K)]
    row_offset: tl.tensor,
    k_offset: tl.tensor,
    num_rows: tl.tensor,
    K: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    offs_row = row_offset + tl.arange(0, BLOCK_ROWS)
    row_ptrs = scale_ptr + offs_row * tl.cdiv(K, BLOCK_K)
    return tl.load(row_ptrs + k_offset // BLOCK_K, mask=offs_row < num_rows, other=0.0)


@triton.jit(do_not_specialize=["M", "zero_point"])
def gemm_kernel(
    a: tl.tensor,  # `a`, `b`, `out` and `residual` are tensor descriptors if USE_TMA, and pointers otherwise
    b: tl.tensor,
    out: tl.tensor,
    residual: tl.tensor,
    a_block_scale_ptr: tl.tensor,  # None unless the operands are block-scaled, with blocks of BLOCK_K
    b_block_scale_ptr: tl.tensor,
    epilogue: tl.tuple,
    zero_point: tl.tensor,
    M: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_TMA: tl.constexpr,
    FLATTEN: tl.constexpr,
    EPILOGUE_SUBTILE: tl.constexpr,
) -> None:
    """Compute `out = epilogue(a @ b.T)` for `a` [M, K] and `b` [N, K]. Each program strides over the output tiles."""
    num_pid_m = tl.cdiv(M, BLOCK_M)
    num_pid_n = (N + BLOCK_N - 1) // BLOCK_N
    if BLOCK_M <= 32:  # after a larger GEMM, a kernel that starts this early is placed on too few SMs
        launch_next_kernel()
    wait_for_previous_kernel()
    for tile_id in tl.range(tl.program_id(0), num_pid_m * num_pid_n, tl.num_programs(0), flatten=FLATTEN):
        m_offset, n_offset = get_tile_offsets(tile_id, num_pid_m, num_pid_n, BLOCK_M, BLOCK_N)
        acc = tl.zeros((BLOCK_M, BLOCK_N), ACC_DTYPE)
        for k_offset in range(0, K, BLOCK_K):
            a_tile = load_tile(a, m_offset, k_offset, M, K, BLOCK_M, BLOCK_K, USE_TMA)
            b_tile = load_tile(b, n_offset, k_offset, N, K, BLOCK_N, BLOCK_K, USE_TMA)
            if b_block_scale_ptr is None:
                acc = accumulate_dot(acc, a_tile, b_tile)
            else:
                a_scale = _load_block_scales(a_block_scale_ptr, m_offset, k_offset, M, K, BLOCK_M, BLOCK_K)
                b_scale = _load_block_scales(b_block_scale_ptr, n_offset, k_offset, N, K, BLOCK_N, BLOCK_K)
                acc += tl.dot(a_tile, b_tile.T) * a_scale[:, None] * b_scale[None, :]
        if EPILOGUE_SUBTILE:
            subtiles = tl.split(tl.permute(tl.reshape(acc, (BLOCK_M, 2, BLOCK_N // 2)), (0, 2, 1)))
        else:
            subtiles = (acc,)
        for index in tl.static_range(2 if EPILOGUE_SUBTILE else 1):
            store_output_tile(
                subtiles[index],
                m_offset=m_offset,
                n_offset=n_offset + index * (BLOCK_N // 2),
                out=out,
                residual=residual,
                epilogue=epilogue,
                zero_point=zero_point,
                M=M,
                N=N,
                ACTIVATION=ACTIVATION,
                GATED=GATED,
                USE_TMA=USE_TMA,
            )


@register_kernel(ops.linear, "cuda")
def linear(
    a: Tensor,
    row_scale: Tensor | None,
    weight: Tensor,
    column_scale: Tensor | None,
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
    """Launch `gemm_kernel`. See `ops.linear` for the arguments."""
    M, K = a.shape
    N = weight.shape[0]
    properties = get_device_properties(a.device)
    out = a.new_empty(M, N // 2 if gated else N, dtype=dtype)
    is_aligned = K % TMA_ALIGNMENT == 0 and out.stride(0) * out.itemsize % TMA_ALIGNMENT == 0
    config = select_gemm_config(
        M,
        N,
        K,
        num_sms=properties.num_sms,
        # A 32-bit output tile does not fit in shared memory beside the operand stages.
        can_use_tma=properties.is_hopper_class and is_aligned and out.itemsize < 4,
        has_residual=residual is not None,
    )
    epilogue = Epilogue(
        row_scale=row_scale,
        column_scale=column_scale,
        bias=bias,
        residual_mean_rstd=residual_moments,
        residual_norm_weight=residual_gain,
        output_multiplier=multiplier,
    )
    is_block_scaled = column_scale is not None and column_scale.ndim == 2
    if is_block_scaled:
        config = adapt_to_block_scales(config)
        epilogue = epilogue._replace(row_scale=None, column_scale=None)

    block_k = config.block_k_bytes // a.itemsize
    out_block_n = config.block_n // 2 if gated else config.block_n
    if config.epilogue_subtile:
        out_block_n //= 2
    num_programs = triton.cdiv(M, config.block_m) * triton.cdiv(N, config.block_n)
    if config.ctas_per_sm is not None:
        num_programs = min(num_programs, config.ctas_per_sm * properties.num_sms)
    use_tma = config.ctas_per_sm is not None

    def create_operand(matrix: Tensor, block_shape: list[int]) -> Tensor | TensorDescriptor:
        return TensorDescriptor.from_tensor(matrix, block_shape) if use_tma else matrix

    gemm_kernel[(num_programs,)](
        a=create_operand(a.contiguous(), [config.block_m, block_k]),
        b=create_operand(weight, [config.block_n, block_k]),
        out=create_operand(out, [config.block_m, out_block_n]),
        residual=None if residual is None else create_operand(residual.contiguous(), [config.block_m, out_block_n]),
        a_block_scale_ptr=row_scale if is_block_scaled else None,
        b_block_scale_ptr=column_scale if is_block_scaled else None,
        epilogue=epilogue,
        zero_point=zero_point,
        M=M,
        N=N,
        K=K,
        ACTIVATION=activation,
        GATED=gated,
        ACC_DTYPE=get_accumulator_dtype(a),
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=block_k,
        USE_TMA=use_tma,
        FLATTEN=config.flatten,
        EPILOGUE_SUBTILE=config.epilogue_subtile,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        launch_pdl=properties.is_hopper_class,
    )
    return out


@register_kernel(ops.matmul, "cuda")
def matmul(a: Tensor, weight: Tensor) -> Tensor:
    """Launch `gemm_kernel` with no epilogue. See `ops.matmul` for the arguments."""
    dtype = torch.int32 if a.dtype == torch.int8 else torch.float32
    return linear(a, row_scale=None, weight=weight, column_scale=None, bias=None, dtype=dtype)
