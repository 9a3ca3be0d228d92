"""Kernel selection. A call runs the highest-priority kernel that accepts it, or else the reference implementation."""

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

# Device type -> the package that registers its kernels when imported. Triton is slow to import, and Linux-only.
_LAZY_BACKENDS = {"cuda": "octavo.ops.triton"}
EXPERIMENTAL_KERNELS_VARIABLE = "OCTAVO_EXPERIMENTAL_KERNELS"


def are_experimental_kernels_enabled() -> bool:
    """Whether to select the CUDA kernels that are tested only in Triton's interpreter, and not yet on a GPU."""
    return os.environ.get(EXPERIMENTAL_KERNELS_VARIABLE) == "1"


@dataclass(frozen=True)
class Kernel:
    """An implementation of an operator for one device type. See `registry.register_kernel`."""

    function: Callable[..., Any]
    can_implement: Callable[..., bool] | None
    priority: int

    @functools.cached_property
    def max_positional_count(self) -> int:
        """The number of positional arguments that `function` accepts."""
        kinds = [parameter.kind for parameter in inspect.signature(self.function).parameters.values()]
        if inspect.Parameter.VAR_POSITIONAL in kinds:
            return sys.maxsize
        return kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD)


@functools.cache
def _load_backend(device_type: str) -> None:
    if device_type in _LAZY_BACKENDS:
        importlib.import_module(_LAZY_BACKENDS[device_type])


class Dispatcher:
    """The kernels of one operator. The device of a call is that of its first argument."""

    def __init__(self, reference: Callable[..., Any]) -> None:
        self.reference = reference
        self._kernels: dict[str, list[Kernel]] = {}
        parameters = inspect.signature(reference).parameters
        self._parameter_names = list(parameters)
        self._defaults = {
            name: parameter.default
            for name, parameter in parameters.items()
            if parameter.default is not parameter.empty
        }

    def add_kernel(self, device_type: str, kernel: Kernel) -> None:
        kernels = self._kernels.setdefault(device_type, [])
        if any(other.priority == kernel.priority for other in kernels):
            raise ValueError(
                f"{self.reference.__name__} already has a {device_type} kernel with priority {kernel.priority}"
            )
        kernels.append(kernel)
        kernels.sort(key=lambda other: other.priority, reverse=True)

    def get_kernels(self, device_type: str) -> list[Kernel]:
        """Return the kernels for `device_type`, in descending priority."""
        _load_backend(device_type)
        return self._kernels.get(device_type, [])

    def bind_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return a call's arguments by name, with defaults. `Signature.bind` is too slow to run on every call."""
        return {**self._defaults, **dict(zip(self._parameter_names, args)), **kwargs}

    def select_implementation(self, device_type: str, /, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        """Return the function that a call with these arguments runs on `device_type`."""
        for kernel in self.get_kernels(device_type):
            if len(args) > kernel.max_positional_count:  # torch omits trailing arguments that have their defaults
                continue
            if kernel.can_implement is None or kernel.can_implement(**self.bind_arguments(args, kwargs)):
                return kernel.function
        return self.reference

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        device = args[0].device
        implementation = self.select_implementation(device.type, *args, **kwargs)
        if device.type != "cuda":
            return implementation(*args, **kwargs)
        with torch.cuda.device(device.index):  # Triton launches on the current device, wherever the tensors are
            return implementation(*args, **kwargs)
