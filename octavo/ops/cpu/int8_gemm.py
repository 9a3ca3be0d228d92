"""Exact INT8 GEMMs. Each function returns int32 [M, N] `a @ b.T` for INT8 matrices [M, K] and [N, K].

This is the only module that calls the private `torch._int_mm` and probes the CPU's INT8 instructions.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from octavo.ops.cpu.avx2_gemm import MAX_EXACT_FLOAT32_K, compute_avx2_gemm
from octavo.ops.cpu.inductor_utils import INT8_PER_WORD, add_tensors, materialize, unpack_int8x4
from octavo.ops.reference.linear import matmul
from octavo.ops.registry import register_kernel

# One AVX2 vector of accumulators. With fewer, Inductor would reduce the next norm in a different order.
SKINNY_BLOCK_N = 8


def compute_native_gemm(a: Tensor, b: Tensor) -> Tensor:
    """Call ATen's INT8 GEMM, which on a CPU is fast and exact only if `has_vnni()`."""
    return torch._int_mm(a, b.T)


def compute_int8_gemm(a: Tensor, b: Tensor) -> Tensor:
    """Multiply without prepacking: with VNNI, or else in float32 over K slices that are short enough to be exact."""
    if has_vnni():
        return compute_native_gemm(a, b)
    slices = zip(a.split(MAX_EXACT_FLOAT32_K, dim=1), b.split(MAX_EXACT_FLOAT32_K, dim=1))
    return add_tensors(a_slice.float().mm(b_slice.float().T).int() for a_slice, b_slice in slices)


def _has_int8_input(codes: Tensor, **_: Any) -> bool:
    return codes.dtype == torch.int8


@register_kernel(matmul, "cpu", can_implement=_has_int8_input)
def compute_weight_gemm(x_q: Tensor, weight: Tensor) -> Tensor:
    """Multiply by a `weight` that is reused across calls, and so is worth prepacking."""
    if uses_avx2_gemm() and x_q.shape[0] > 0:
        return compute_avx2_gemm(x_q, weight)
    return compute_int8_gemm(x_q, weight)


def compute_skinny_gemm(x_q: Tensor, weight: Tensor) -> Tensor:
    """Multiply as a reduction that Inductor fuses. Compiled, this is faster than calling oneDNN when M is small."""
    out_features, in_features = weight.shape
    if out_features % SKINNY_BLOCK_N or in_features % INT8_PER_WORD:
        return compute_weight_gemm(x_q, weight)
    weight_bytes = unpack_int8x4(weight.view(torch.int32).unflatten(0, (-1, 1, SKINNY_BLOCK_N)))
    input_bytes = unpack_int8x4(x_q.view(torch.int32)[:, None])
    word_acc = add_tensors(weight_byte * input_byte for weight_byte, input_byte in zip(weight_bytes, input_bytes))
    acc = word_acc.sum(3, dtype=torch.int32)  # [N / SKINNY_BLOCK_N, M, SKINNY_BLOCK_N]
    return materialize(acc.transpose(0, 1)).flatten(1)


def has_int8_kernels() -> bool:
    """Return whether this CPU runs weight GEMMs with integer instructions."""
    return has_vnni() or uses_avx2_gemm()


def has_avx2() -> bool:
    return torch.cpu._is_avx2_supported()


@functools.cache
def has_vnni() -> bool:
    """Return whether oneDNN uses AVX-512 VNNI. Without it, `torch._int_mm` is slow or silently saturates at 16 bits.

    The CPU flag is not sufficient, because ONEDNN_MAX_CPU_ISA can restrict oneDNN to an older instruction set.
    """
    return torch.cpu._is_vnni_supported() and _is_exact(compute_native_gemm)


@functools.cache
def uses_avx2_gemm() -> bool:
    return not has_vnni() and has_avx2() and _is_exact(compute_avx2_gemm)


def _is_exact(gemm: Callable[[Tensor, Tensor], Tensor]) -> bool:
    """Probe `gemm` with operands that saturate a 16-bit intermediate."""
    int8_max = torch.iinfo(torch.int8).max
    operand = torch.full((64, 256), int8_max, dtype=torch.int8)
    expected = int8_max * int8_max * operand.shape[1]
    return bool((gemm(operand, operand) == expected).all())
