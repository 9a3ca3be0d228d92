"""When and how an engine's graph is compiled for the CPU with Inductor."""

import torch
from torch import fx, nn

from octavo.errors import InputError
from octavo.quant.inductor.partition import MAX_SKINNY_ROWS, compile_graph
from octavo.quant.lowering.lower import FUSED_QLEVEL, Lowered
from octavo.quant.qparams import QParams
from octavo.runtime.forward import run_forward
from octavo.runtime.kernel_support import has_cpu_gemm_kernels

MIN_PARAMETERS_TO_COMPILE = 50 * 10**6  # for a smaller model, compilation takes longer than it saves


def should_compile(
    model: nn.Module, qparams: QParams, qlevel: int, device: torch.device, *, requested: bool | None
) -> bool:
    """Decide from the `compile` option, or from the model's size if `requested` is None. GPUs use no compiler."""
    if device.type != "cpu":
        return False
    is_compilable = qlevel == FUSED_QLEVEL and has_cpu_gemm_kernels(qparams) and not qparams.list_simulated_modules()
    if requested is None:
        parameter_count = sum(parameter.numel() for parameter in model.parameters())
        return is_compilable and parameter_count >= MIN_PARAMETERS_TO_COMPILE
    if requested and not is_compilable:
        raise InputError("--compile needs an INT8 artifact at qlevel 4 and a CPU with AVX2")
    return requested


def compile_for_cpu(lowered: Lowered) -> fx.GraphModule:
    """Compile the graph's prefill and decode variants now, outside any timed run. May raise `CompilationError`."""
    graph = compile_graph(lowered.graph, lowered.cache)
    prefill_length = MAX_SKINNY_ROWS + 1
    run_forward(graph, lowered.cache, [0] * (prefill_length + 1), torch.device("cpu"), num_decode_steps=1)
    return graph
