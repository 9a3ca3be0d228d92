"""Piecewise compilation of a qlevel 4 INT8 graph for the CPU.

The graph is split at its attention nodes. The region between two of them is the same code in every block, so it is
compiled once. Regions that occur only once, and the nodes before the first and after the last attention, run eagerly.
"""

import copy
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from octavo import ops
from octavo.ops.cpu.decompositions import compute_factored_transform, compute_gelu, compute_silu
from octavo.ops.cpu.int8_gemm import compute_skinny_gemm, compute_weight_gemm, has_vnni
from octavo.ops.element_types import cast_output_
from octavo.ops.registry import REFERENCE_IMPLEMENTATIONS
from octavo.ops.step import PAGE_SIZE, CacheShape
from octavo.quant.graph.analysis import find_calls, get_argument
from octavo.quant.inductor.aoti_cache import CompiledFunction, DynamicDims, Overrides
from octavo.quant.inductor.attention import TYPICAL_NUM_PAGES, create_compiled_attention
from octavo.quant.inductor.region import Region

MAX_SKINNY_ROWS = 4  # without VNNI, a decoder's steps of up to this many tokens use `compute_skinny_gemm`
TYPICAL_NUM_TOKENS = 384
TYPICAL_SKINNY_NUM_TOKENS = 2

_KV_CACHE_DYNAMIC_DIMS = {1: TYPICAL_NUM_PAGES, 3: PAGE_SIZE}
_DECOMPOSITIONS: Overrides = {F.gelu: compute_gelu, F.silu: compute_silu, ops.transform: compute_factored_transform}


def compile_graph(source: fx.GraphModule, cache_shape: CacheShape | None) -> fx.GraphModule:
    """Return a copy of `source` that calls compiled functions, each of which compiles on its first call.

    The copy shares the tensors of `source`, except those of gated linear layers. An encoder has no `cache_shape`.
    """
    module = fx.GraphModule(source, copy.deepcopy(source.graph))
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=operator.getitem):
        node.all_input_nodes[0].append(node)  # unpack each tuple at once, so only tensors cross region boundaries
    for node in find_calls(graph, ops.linear):
        if get_argument(node, "gated"):
            _deinterleave_gated_linear(module, node)

    attention_nodes = [node for node in graph.nodes if node.target in (ops.attention, ops.paged_attention)]
    regions_by_signature: dict[str, list[Region]] = defaultdict(list)
    for start_node, end_node in itertools.pairwise(attention_nodes):
        region = Region(module, start_node, end_node)
        regions_by_signature[region.signature].append(region)
    for regions in regions_by_signature.values():
        if len(regions) > 1:
            compiled_function = _compile_region(regions[0], is_decoder=cache_shape is not None)
            for region in regions:
                region.replace_with_call(compiled_function)

    compiled_attention = create_compiled_attention(cache_shape)
    if compiled_attention is not None:
        for node in attention_nodes:
            node.target = compiled_attention
    graph.eliminate_dead_code(is_impure_node=lambda node: node.op != "get_attr")
    module.recompile()
    return module


def _compile_region(region: Region, is_decoder: bool) -> Callable[..., list[Tensor]]:
    """Return the compiled function of `region`, which selects a GEMM implementation by the number of tokens."""
    general_function = _compile_with_gemm(region, compute_weight_gemm, TYPICAL_NUM_TOKENS)
    if has_vnni() or not is_decoder:
        return general_function
    skinny_function = _compile_with_gemm(region, compute_skinny_gemm, TYPICAL_SKINNY_NUM_TOKENS)

    def run_by_num_tokens(*arguments: Tensor) -> list[Tensor]:
        num_tokens = len(arguments[0])
        return skinny_function(*arguments) if num_tokens <= MAX_SKINNY_ROWS else general_function(*arguments)

    return run_by_num_tokens


def _compile_with_gemm(
    region: Region, gemm: Callable[[Tensor, Tensor], Tensor], typical_num_tokens: int
) -> CompiledFunction:
    def run_matmul(codes: Tensor, weight: Tensor) -> Tensor:
        implementation = gemm if codes.dtype == torch.int8 else REFERENCE_IMPLEMENTATIONS[ops.matmul]
        return implementation(codes, weight)

    kv_cache_nodes = region.find_kv_cache_nodes()
    dynamic_dims: list[DynamicDims] = [
        _KV_CACHE_DYNAMIC_DIMS if node in kv_cache_nodes else {0: typical_num_tokens}
        for node in region.find_input_nodes()
    ]
    dynamic_dims += [{} for _ in region.constants]
    return CompiledFunction(
        region.function,
        name=f"{gemm.__name__} {region.signature}",
        dynamic_dims=dynamic_dims,
        overrides={**_DECOMPOSITIONS, ops.matmul: run_matmul},
    )


def _deinterleave_gated_linear(module: fx.GraphModule, linear_node: fx.Node) -> None:
    """Reorder a gated layer's rows as all gate rows, then all up rows. Inductor does not vectorize strided loads."""
    for argument_name in ("weight", "column_scale", "bias"):
        constant_node = get_argument(linear_node, argument_name)
        if constant_node is None:
            continue
        submodule_name, _, attribute_name = constant_node.target.rpartition(".")
        submodule = module.get_submodule(submodule_name)
        interleaved = getattr(submodule, attribute_name)
        setattr(submodule, attribute_name, torch.cat([interleaved[0::2], interleaved[1::2]]))
    linear_node.target = _run_deinterleaved_linear


def _run_deinterleaved_linear(
    activation: str,
    gated: bool,
    dtype: torch.dtype,
    multiplier: Tensor | None = None,
    zero_point: int | Tensor = 0,
    **gemm_arguments: Any,
) -> Tensor:
    """Compute a gated `ops.linear` whose rows `_deinterleave_gated_linear` has reordered."""
    gate, up = REFERENCE_IMPLEMENTATIONS[ops.linear](**gemm_arguments, dtype=torch.float32).chunk(2, dim=1)
    output = ops.activation(gate, activation) * up
    if multiplier is not None:
        output = output * multiplier
    return cast_output_(output, dtype, zero_point)
