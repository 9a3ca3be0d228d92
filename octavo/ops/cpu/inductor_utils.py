"""Tensor expressions that steer Inductor's CPU code generation without changing any value."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

INT8_PER_WORD = 4


def materialize(x: Tensor) -> Tensor:
    """Make Inductor compute `x` once into a buffer, instead of recomputing it in each loop that reads it."""
    if not torch.compiler.is_compiling():
        return x
    x = x.contiguous()
    # `as_strided` forces a buffer. Tracing rejects in-place writes to its result, hence the clone.
    return x.as_strided(x.shape, x.stride()).clone()


def unpack_int8x4(x: Tensor) -> list[Tensor]:
    """Split int32 words into their four sign-extended bytes, least significant first. Returns [x] for an int8 `x`.

    Without AVX-512, Inductor's vector loads of int8 stall, so kernels load words and unpack them in registers.
    """
    if x.dtype == torch.int8:
        return [x]
    return [(x << shift) >> 24 for shift in (24, 16, 8, 0)]


def add_tensors(tensors: Iterable[Tensor]) -> Tensor:
    """Add `tensors` from left to right. Unlike `sum`, this adds no initial zero."""
    return functools.reduce(torch.add, tensors)
