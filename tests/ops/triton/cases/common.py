"""The case registry, and random inputs on the device under test."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import NamedTuple

import torch

from octavo.ops.registry import get_dispatcher

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
IS_INTERPRETER = "TRITON_INTERPRET" in os.environ
IS_COMPILE_ONLY = not HAS_GPU and not IS_INTERPRETER
FLOAT = torch.float16 if IS_INTERPRETER else torch.bfloat16  # the interpreter has no bfloat16 arithmetic
INT8 = torch.int8
FP8 = torch.float8_e4m3fn
QUANTIZED_STD = 40  # of random 8-bit values


class Call(NamedTuple):
    operator: Callable
    arguments: dict  # by the operator's parameter names
    mutated: tuple[str, ...] = ()  # the arguments that are outputs too

    def get_positional_arguments(self):
        """Return `arguments` in the operator's order, with defaults for the positional parameters between them."""
        bound = inspect.signature(get_dispatcher(self.operator).reference).bind(**self.arguments)
        bound.apply_defaults()
        return bound.args

    def run_kernel(self):
        """Run the kernel that a GPU would select, whichever device the tensors are on."""
        dispatcher = get_dispatcher(self.operator)
        arguments = self.get_positional_arguments()
        kernel = dispatcher.select_implementation("cuda", *arguments)
        assert kernel is not dispatcher.reference
        return kernel(*arguments)


CASES: dict[str, Callable[[], Call]] = {}


def register_cases(*variants, compiled_only=()):
    """Register the decorated builder once for each dictionary of its keyword arguments.

    The interpreter skips `compiled_only`: it is too slow for real model sizes, and rounds to FP8 incorrectly.
    """

    def register(build):
        for variant in variants if IS_INTERPRETER else (*variants, *compiled_only):
            options = [f"{name}={str(value).removeprefix('torch.')}" for name, value in variant.items()]
            name = "-".join([build.__name__.removeprefix("build_"), *options])
            CASES[name] = functools.partial(build, **variant)
        return build

    return register


def create_normal(*shape, dtype=torch.float32, std=1.0):
    """Return normally distributed values. An 8-bit `dtype` gets integers that use its range."""
    if IS_COMPILE_ONLY:
        return torch.empty(*shape, dtype=dtype)
    x = torch.randn(*shape, device=DEVICE) * std
    if dtype.itemsize == 1:
        x = (x * QUANTIZED_STD).round().clamp(-128, 127)
    return x.to(dtype)


def create_positive(*shape, mean=1.0):
    return (torch.rand(*shape, device=DEVICE) + 0.5) * mean


def get_unit_output_scale(k):
    """Return the scale that gives a dot product of `k` random 8-bit values unit variance."""
    return k**-0.5 / QUANTIZED_STD**2
