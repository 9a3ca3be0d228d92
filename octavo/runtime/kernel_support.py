"""Which of a model's quantized operators have kernels on a device."""

import torch

from octavo.errors import InputError
from octavo.ops.cpu.int8_gemm import has_avx2, has_int8_kernels
from octavo.ops.dispatch import are_experimental_kernels_enabled
from octavo.quant.lowering.lower import FAKE_QUANT_QLEVEL, FLOAT_QLEVEL
from octavo.quant.qparams import QParams
from octavo.quant.recipe import LinearScheme
from octavo.runtime.model_info import Kernels
from octavo.utils.device import get_device_name, supports_fp8


def classify_kernels(qparams: QParams, qlevel: int, device: torch.device) -> Kernels:
    """Return `real` only if every quantized operator, including attention on the KV cache, runs a quantized kernel."""
    if qlevel == FLOAT_QLEVEL or not (qparams.linears or qparams.attentions):
        return "float"
    if qlevel == FAKE_QUANT_QLEVEL or qparams.list_simulated_modules():
        return "simulated"
    if device.type == "cuda":
        has_int4 = any(scheme.format == "int4" for scheme in qparams.linears.values())
        return "simulated" if has_int4 and not are_experimental_kernels_enabled() else "real"
    has_int8_cache = all(scheme.format == "int8" for scheme in qparams.attentions.values())
    has_gemm_kernels = all(_has_cpu_gemm_kernel(scheme) for scheme in qparams.linears.values())
    return "real" if has_avx2() and has_gemm_kernels and has_int8_cache else "simulated"


def _has_cpu_gemm_kernel(scheme: LinearScheme) -> bool:
    return scheme.format == "int4" or (scheme.format == "int8" and not scheme.weight_only and has_int8_kernels())


def has_cpu_gemm_kernels(qparams: QParams) -> bool:
    """Whether every quantized linear layer is INT8 W8A8, for which this CPU has a kernel that can be compiled."""
    is_int8 = all(scheme.format == "int8" and not scheme.weight_only for scheme in qparams.linears.values())
    return is_int8 and has_int8_kernels()


def require_device_support(qparams: QParams, qlevel: int, device: torch.device) -> None:
    if qlevel > FAKE_QUANT_QLEVEL and qparams.has_fp8_kernels and not supports_fp8(device):
        raise InputError(f"{get_device_name(device)} has no FP8 instructions; simulate them with --qlevel 2")
