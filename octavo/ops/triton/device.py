"""The GPU properties that select a kernel configuration."""

import functools
from typing import NamedTuple

import torch

from octavo.errors import InputError

MIN_CAPABILITY = (8, 0)  # the kernels use bfloat16 and Ampere's INT8 MMA instructions


class DeviceProperties(NamedTuple):
    num_sms: int
    capability: tuple[int, int]

    @property
    def is_hopper_class(self) -> bool:
        """Whether the GPU has TMA, programmatic dependent launch and 227 KB of shared memory per block.

        Configurations for every other GPU, including compute capability 12.0, fit in 99 KB of shared memory.
        """
        return self.capability[0] in (9, 10)


# What CPU tensors are configured for in Triton's interpreter. Few SMs make small inputs take the persistent paths.
INTERPRETER_PROPERTIES = DeviceProperties(num_sms=4, capability=(9, 0))


def require_supported_device(device: torch.device) -> None:
    """Raise `InputError` if `device` is a GPU that the kernels do not compile for."""
    if device.type != "cuda":
        return
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < MIN_CAPABILITY:
        raise InputError(
            f"{device} ({torch.cuda.get_device_name(device)}) has compute capability {major}.{minor}, and Octavo "
            f"requires {MIN_CAPABILITY[0]}.{MIN_CAPABILITY[1]} (Ampere) or later; use another GPU or --device cpu"
        )


@functools.cache
def get_device_properties(device: torch.device) -> DeviceProperties:
    if device.type != "cuda":
        return INTERPRETER_PROPERTIES
    require_supported_device(device)
    return DeviceProperties(
        num_sms=torch.cuda.get_device_properties(device).multi_processor_count,
        capability=torch.cuda.get_device_capability(device),
    )
