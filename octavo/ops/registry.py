"""Defines `torch.ops.octavo` operators from their reference implementations, and registers kernels for them.

An operator is one node of an FX graph. Its name and argument names are stored in exported `.pt2` files, so they never
change; a new argument goes last and has a default.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import torch
from torch.overrides import TorchFunctionMode

from octavo.ops.dispatch import Dispatcher, Kernel

Function = TypeVar("Function", bound=Callable[..., Any])

LIBRARY = torch.library.Library("octavo", "DEF")
REFERENCE_IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}  # keyed by operator
_DISPATCHERS: dict[Any, Dispatcher] = {}
_DISPATCH_KEYS = ("CPU", "CUDA")


def _define_schema(reference: Callable[..., Any], mutates: tuple[str, ...]) -> Any:
    LIBRARY.define(reference.__name__ + torch.library.infer_schema(reference, mutates_args=mutates))
    operator = getattr(torch.ops.octavo, reference.__name__).default
    REFERENCE_IMPLEMENTATIONS[operator] = reference
    return operator


def define_composite_operator(*, mutates: tuple[str, ...] = ()) -> Callable[[Function], Function]:
    """Define a differentiable operator that always runs the decorated function."""

    def define(reference: Function) -> Function:
        operator = _define_schema(reference, mutates)
        LIBRARY.impl(operator, reference, "CompositeImplicitAutograd")
        return cast(Function, operator)

    return define


def define_kernel_operator(
    *, fake: Callable[..., Any], mutates: tuple[str, ...] = ()
) -> Callable[[Function], Function]:
    """Define an operator that kernels may implement, with the decorated function as its reference implementation.

    `fake` returns empty outputs of the right shapes and dtypes for tracing. Like a kernel's `can_implement`, it
    receives every argument by keyword, with defaults filled in.
    """

    def define(reference: Function) -> Function:
        operator = _define_schema(reference, mutates)
        dispatcher = Dispatcher(reference)
        _DISPATCHERS[operator] = dispatcher
        for dispatch_key in _DISPATCH_KEYS:
            LIBRARY.impl(operator, dispatcher, dispatch_key)

        def run_fake(*args: Any, **kwargs: Any) -> Any:
            return fake(**dispatcher.bind_arguments(args, kwargs))

        torch.library.register_fake(operator, run_fake, lib=LIBRARY)
        return cast(Function, operator)

    return define


def define_kernel_function(reference: Function) -> Function:
    """Let kernels implement a Python function whose arguments do not fit an operator schema."""
    dispatcher = Dispatcher(reference)
    functools.update_wrapper(dispatcher, reference)
    _DISPATCHERS[dispatcher] = dispatcher
    return cast(Function, dispatcher)


def get_dispatcher(operator: Callable[..., Any]) -> Dispatcher:
    return _DISPATCHERS[operator]


def register_kernel(
    operator: Callable[..., Any],
    device_type: str,
    *,
    can_implement: Callable[..., bool] | None = None,
    priority: int = 0,
) -> Callable[[Function], Function]:
    """Register the decorated function as a kernel of `operator`, and return it unchanged.

    Args:
        operator: The result of `define_kernel_operator` or `define_kernel_function`. The kernel has the same
            positional parameters and defaults, under any names. If it omits trailing parameters, it is skipped for
            calls that set them.
        device_type: "cpu" or "cuda". A CUDA kernel runs with its first argument's device as the current device.
        can_implement: Returns whether the kernel supports a call's dtypes, shapes, options and device capability. It
            receives every argument by keyword, with defaults filled in. None accepts every call.
        priority: Kernels are tried in descending priority, which is unique per operator and device type.
    """

    def register(function: Function) -> Function:
        get_dispatcher(operator).add_kernel(device_type, Kernel(function, can_implement, priority))
        return function

    return register


class InlineOperators(TorchFunctionMode):
    """A tracing mode that replaces each operator with its reference implementation, recursively.

    `overrides` maps operators or other torch functions to replacements, and takes precedence.
    """

    def __init__(self, overrides: Mapping[Any, Callable[..., Any]]) -> None:
        self._replacements = {**REFERENCE_IMPLEMENTATIONS, **overrides}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function not in self._replacements:
            return function(*args, **kwargs)
        with self:  # a mode is disabled inside its own handler
            return self._replacements[function](*args, **kwargs)
