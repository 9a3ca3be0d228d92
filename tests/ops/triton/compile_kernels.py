"""Compile the kernel cases for a GPU that need not be present, and check their shared memory.

Usage: python -m tests.ops.triton.compile_kernels MAJOR.MINOR [CASE_NAME_REGEX]
"""

import os
import re
import sys
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from octavo.ops.dispatch import EXPERIMENTAL_KERNELS_VARIABLE
from octavo.ops.triton import device
from tests.ops.triton.cases import CASES

KIB = 1024
# Per block. Code for 8.0 is held to the limit of 8.6, which gets the same configurations.
MAX_SHARED_MEMORY = {(8, 0): 99 * KIB, (8, 9): 99 * KIB, (9, 0): 227 * KIB, (12, 0): 99 * KIB}
MIN_FP8_CAPABILITY = (8, 9)


def enable_compile_only_mode(capability):
    """Make every kernel launch compile for `capability` instead of running."""

    def create_launcher(kernel, grid):
        def compile_kernel(*args, **kwargs):
            shared_memory = kernel.run(*args, grid=grid, warmup=True, **kwargs).metadata.shared
            assert shared_memory <= MAX_SHARED_MEMORY[capability], f"{kernel} uses {shared_memory} bytes"

        return compile_kernel

    major, minor = capability
    target = GPUTarget("cuda", 10 * major + minor, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.__getitem__ = create_launcher
    device.INTERPRETER_PROPERTIES = device.DeviceProperties(num_sms=132, capability=capability)


def compile_cases(capability_name, pattern=""):
    capability = tuple(int(part) for part in capability_name.split("."))
    enable_compile_only_mode(capability)
    os.environ[EXPERIMENTAL_KERNELS_VARIABLE] = "1"
    names = [name for name in CASES if re.search(pattern, name)]
    assert names, f"no case matches {pattern!r}"
    for name in names:
        if "float8" not in name or capability >= MIN_FP8_CAPABILITY:
            print(name, flush=True)
            CASES[name]().run_kernel()


if __name__ == "__main__":
    compile_cases(*sys.argv[1:])
