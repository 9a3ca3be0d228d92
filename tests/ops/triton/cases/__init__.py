"""Operator calls at irregular sizes, shared by the accuracy tests and the compile-only tests."""

from tests.ops.triton.cases import attention, gemm, loss, quantize, sampling  # noqa: F401
from tests.ops.triton.cases.common import CASES

__all__ = ["CASES"]
