"""Device and dtype selection, and device properties."""

import ctypes
import os
import platform
import resource

import psutil
import torch

from octavo.errors import InputError, require_choice

FLOAT_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
MIN_FP8_CAPABILITY = (8, 9)

# Parameters of glibc's `mallopt`, and their largest values.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
MAX_TRIM_THRESHOLD = 2**31 - 1
MAX_MMAP_THRESHOLD = 32 << 20


def resolve_device(name: str | torch.device | None) -> torch.device:
    """Parse `cpu`, `cuda` or `cuda:N`. The default is a GPU if there is one: under torchrun, this rank's."""
    default_name = "cuda" if torch.cuda.is_available() else "cpu"
    device_type, _, index = str(name or default_name).lower().partition(":")
    require_choice("device", device_type, ("cpu", "cuda"))
    if device_type == "cpu":
        return torch.device("cpu")
    index = index or os.environ.get("LOCAL_RANK", "0")
    if not index.isdecimal() or int(index) >= torch.cuda.device_count():
        raise InputError(f"device cuda:{index} does not exist; PyTorch finds {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", int(index))


def resolve_dtype(name: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    """Parse a float dtype. The default is bfloat16 on a GPU, and float32 on a CPU."""
    if not name:
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    name = str(name).removeprefix("torch.")
    require_choice("dtype", name, FLOAT_DTYPES)
    return FLOAT_DTYPES[name]


def get_fastest_dtype_name(device: torch.device) -> str:
    """On a CPU, bfloat16 is four times as fast as float32 with AVX-512 BF16, and far slower without it."""
    has_bfloat16 = device.type == "cuda" or torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if has_bfloat16 else "float32"


def disable_malloc_trim() -> None:
    """Make glibc keep freed memory for the rest of the process. Otherwise every step page-faults its tensors again."""
    libc_name, _ = platform.libc_ver()
    if libc_name == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, MAX_MMAP_THRESHOLD)
        libc.mallopt(M_TRIM_THRESHOLD, MAX_TRIM_THRESHOLD)


def supports_fp8(device: torch.device) -> bool:
    return device.type == "cpu" or torch.cuda.get_device_capability(device) >= MIN_FP8_CAPABILITY


def get_device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def get_total_memory(device: torch.device) -> int:
    """Return the bytes that this process may use on `device`, taking a CPU process's resource limits into account."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    soft_limits = [resource.getrlimit(limit)[0] for limit in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    finite_limits = [limit for limit in soft_limits if limit != resource.RLIM_INFINITY]
    return min([psutil.virtual_memory().total, *finite_limits])


def get_free_memory(device: torch.device) -> int:
    """Return the bytes that new tensors can use on `device`, including PyTorch's cached blocks."""
    if device.type == "cpu":
        return min(psutil.virtual_memory().available, get_total_memory(device))
    free_bytes, _ = torch.cuda.mem_get_info(device)
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free_bytes + cached_bytes
