"""Compares every INT8 GEMM with int64 arithmetic. It also runs as a program, under ONEDNN_MAX_CPU_ISA=AVX2."""

import itertools

import torch

from octavo import ops
from octavo.ops.cpu.int8_gemm import compute_int8_gemm, compute_skinny_gemm, uses_avx2_gemm
from octavo.ops.registry import REFERENCE_IMPLEMENTATIONS

SHAPES = [(1, 576, 96), (5, 2, 3), (16, 4100, 77), (3, 1023, 1), (2, 1, 4), (300, 1536, 40), (0, 64, 8)]  # M, K, N
GEMMS = [ops.matmul, REFERENCE_IMPLEMENTATIONS[ops.matmul], compute_int8_gemm, compute_skinny_gemm]


def create_operands(num_rows, k):
    """Return INT8 matrices with the extreme sums and pair sums of each sign, and one with a realistic distribution."""
    matrices = [
        torch.full((num_rows, k), 127),
        torch.full((num_rows, k), -128),
        torch.randint(2, (num_rows, k)) * 255 - 128,
        (40 * torch.randn(num_rows, k)).clamp(-128, 127),
    ]
    return [matrix.to(torch.int8) for matrix in matrices]


def assert_gemms_are_exact(m, k, n):
    torch.manual_seed(0)
    for x_q, weight in itertools.product(create_operands(m, k), create_operands(n, k)):
        expected = x_q.long() @ weight.long().T
        for gemm in GEMMS:
            actual = gemm(x_q, weight)
            assert actual.dtype == torch.int32, gemm
            assert torch.equal(actual.long(), expected), gemm


if __name__ == "__main__":
    assert uses_avx2_gemm()
    for shape in SHAPES:
        assert_gemms_are_exact(*shape)
