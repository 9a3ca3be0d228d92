"""The fusion passes of qlevel 4. Each merges a neighboring operator into one that has a kernel."""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable

import torch
from torch import Tensor, fx

from octavo import ops
from octavo.quant.graph.analysis import (
    UNQUANTIZED_DTYPES,
    find_calls,
    get_argument,
    get_binary_operands,
    get_module_name,
    set_module_name,
)
from octavo.quant.graph.rewriter import GraphRewriter
from octavo.quant.lowering.level import Value

LINEAR_OPERATORS = (ops.linear, ops.linear_w4a16)

# Their arguments: the constants with one entry per output channel, and the steps of the fused epilogue.
PER_CHANNEL_ARGUMENTS = ("weight", "column_scale", "scales", "zero_points", "bias", "multiplier")
EPILOGUE_ARGUMENTS = ("activation", "gated", "residual", "multiplier")
FUSABLE_ACTIVATIONS = ("gelu", "gelu_tanh", "silu")  # those that the GPU kernels' epilogue implements

MOMENTS_OUTPUT_INDEX = 2  # in the result of `ops.quantize_rows`


def fuse(rewriter: GraphRewriter, dtype: torch.dtype) -> None:
    """Run all fusion passes. Each fuses only an exact match of its pattern, so any other operator is a barrier."""
    passes = (
        _fuse_activations,
        _fuse_gated_activations,
        _fuse_residual_adds,
        _fuse_static_quantization,
        _merge_parallel_linears,
        _fuse_norms,
    )
    for run_pass in passes:
        rewriter.graph.eliminate_dead_code()
        run_pass(rewriter)
    rewriter.graph.eliminate_dead_code()
    _replace_remaining_norms(rewriter, dtype)


def _is_fusable_linear(node: fx.Node, epilogue: Collection[str] = ()) -> bool:
    """Return whether `node` is a linear layer with one user, and exactly the steps in `epilogue` fused so far."""
    if node.target not in LINEAR_OPERATORS or len(node.users) != 1:
        return False
    return {name for name in EPILOGUE_ARGUMENTS if node.kwargs.get(name)} == set(epilogue)


def _get_merge_signature(rewriter: GraphRewriter, linear: fx.Node, ignored: Collection[str] = ()) -> Hashable:
    """Return a key that is equal for linear layers whose output channels one GEMM can compute."""
    arguments = {name: value for name, value in linear.kwargs.items() if value is not None and name not in ignored}
    for name in arguments.keys() & PER_CHANNEL_ARGUMENTS:  # their values may differ, but not their layouts
        constant = rewriter.get_constant_argument(linear, name)
        assert constant is not None
        arguments[name] = (constant.shape[1:], None if constant.dtype in UNQUANTIZED_DTYPES else constant.dtype)
    return linear.target, frozenset(arguments.items())


def _fuse_activations(rewriter: GraphRewriter) -> None:
    """Fuse `activation(linear(x))`."""
    for node in find_calls(rewriter.graph, ops.activation):
        linear = get_argument(node, "x")
        if _is_fusable_linear(linear) and get_argument(node, "function") in FUSABLE_ACTIVATIONS:
            rewriter.update_arguments(linear, activation=get_argument(node, "function"))
            rewriter.replace_node(node, linear)


def _fuse_gated_activations(rewriter: GraphRewriter) -> None:
    """Fuse `activation(gate(x)) * up(x)` into one GEMM. The weight rows are interleaved, so that a tile has both."""
    for node in find_calls(rewriter.graph, operator.mul):
        operands = get_binary_operands(node, operator.mul)
        if operands is None:
            continue
        gate, up = operands
        if not (_is_fusable_linear(gate, epilogue=["activation"]) and _is_fusable_linear(up)):
            continue
        if _get_merge_signature(rewriter, gate, ignored=["activation"]) == _get_merge_signature(rewriter, up):
            _merge_output_channels(rewriter, [gate, up], _interleave_rows)
            rewriter.update_arguments(gate, gated=True)
            rewriter.replace_node(node, gate)


def _fuse_residual_adds(rewriter: GraphRewriter) -> None:
    """Fuse `linear(x) + residual`, if the residual is computed before the linear layer."""
    for node in find_calls(rewriter.graph, operator.add):
        operands = get_binary_operands(node, operator.add)
        if operands is None:
            continue
        residual, linear = sorted(operands)
        if _is_fusable_linear(linear):
            rewriter.update_arguments(linear, residual=residual)
            rewriter.replace_node(node, linear)


def _fuse_static_quantization(rewriter: GraphRewriter) -> None:
    """Let a GEMM or an attention write quantized output, if its consumer has a static scale and no rotation."""
    for node in find_calls(rewriter.graph, ops.quantize_rows):
        producer = get_argument(node, "x")
        multiplier = get_argument(node, "multiplier")
        if get_argument(node, "dynamic") or get_argument(node, "hadamard") or len(producer.users) > 1:
            continue
        if producer.target is ops.linear:
            producer.prepend(multiplier)
            rewriter.update_arguments(producer, multiplier=multiplier)
        elif producer.target in (ops.attention, ops.paged_attention) and get_argument(producer, "value_scale"):
            scale_name = get_argument(producer, "value_scale").target
            rewriter.tensors[scale_name] = rewriter.tensors[scale_name] * rewriter.tensors[multiplier.target]
        else:
            continue
        rewriter.update_arguments(
            producer, dtype=get_argument(node, "dtype"), zero_point=get_argument(node, "zero_point")
        )
        # Static quantization has one user, which selects the quantized tensor from the operator's results.
        (quantized_output,) = node.users
        rewriter.replace_node(quantized_output, producer)


def _merge_parallel_linears(rewriter: GraphRewriter) -> None:
    """Merge GEMMs with the same input and epilogue, such as the Q, K and V projections, and split their output."""
    candidates = defaultdict(list)
    for node in rewriter.graph.nodes:
        if node.target in LINEAR_OPERATORS and not get_argument(node, "gated"):
            candidates[_get_merge_signature(rewriter, node)].append(node)
    for linears in candidates.values():
        if len(linears) > 1:
            _merge_and_split(rewriter, linears)


def _merge_and_split(rewriter: GraphRewriter, linears: list[fx.Node]) -> None:
    merged = linears[0]
    widths = [len(rewriter.tensors[get_argument(node, "weight").target]) for node in linears]
    users = [list(node.users) for node in linears]
    _merge_output_channels(rewriter, linears, torch.cat)
    with rewriter.insert_before(merged.next):
        split = rewriter.make_proxy(merged).split(widths, 1)
        outputs = [split[index].node for index in range(len(linears))]
    for linear, output, consumers in zip(linears, outputs, users):
        set_module_name(output, get_module_name(linear))
        for consumer in consumers:
            consumer.replace_input_with(linear, output)


def _merge_output_channels(
    rewriter: GraphRewriter, linears: list[fx.Node], combine: Callable[[list[Tensor]], Tensor]
) -> None:
    """Give the first of `linears` the per-channel constants of all, under a name such as `q_proj_k_proj_v_proj`."""
    merged = linears[0]
    module_paths = [get_argument(node, "weight").target.split(".")[:-1] for node in linears]
    merged_name = ".".join([*module_paths[0][:-1], "_".join(path[-1] for path in module_paths)])
    with rewriter.insert_before(merged):
        for name in PER_CHANNEL_ARGUMENTS:
            if merged.kwargs.get(name) is None:
                continue
            # Popping frees the separate tensors as soon as they are merged.
            tensors = [rewriter.tensors.pop(get_argument(node, name).target) for node in linears]
            rewriter.update_arguments(
                merged, **{name: rewriter.make_constant(f"{merged_name}.{name}", combine(tensors))}
            )


def _interleave_rows(tensors: list[Tensor]) -> Tensor:
    return torch.stack(tensors, 1).flatten(0, 1)


def _fuse_norms(rewriter: GraphRewriter) -> None:
    """Fuse each norm into every quantization of its output, and a post-norm into the GEMM that adds it as residual."""
    for norm in find_calls(rewriter.graph, ops.norm):
        quantizers = sorted(user for user in norm.users if user.target is ops.quantize_rows)
        for quantizer in quantizers:
            _fuse_norm_into_quantizer(rewriter, norm, quantizer)
        if not quantizers or not get_argument(norm, "centered"):
            continue
        for user in list(norm.users):
            if user.target is ops.linear and get_argument(user, "residual") is norm and quantizers[0] < user:
                _fuse_norm_into_residual(rewriter, norm, user, quantizers[0])


def _fuse_norm_into_quantizer(rewriter: GraphRewriter, norm: fx.Node, quantizer: fx.Node) -> None:
    """Move the norm into `quantizer`, and fold the quantizer's multiplier into the norm's weight and bias."""
    rewriter.update_arguments(
        quantizer, x=get_argument(norm, "x"), eps=get_argument(norm, "eps"), centered=get_argument(norm, "centered")
    )
    multiplier = get_argument(quantizer, "multiplier")
    for name in ("weight", "bias"):
        parameter = get_argument(norm, name)
        if parameter is not None and multiplier is not None:
            folded = rewriter.tensors[parameter.target] * rewriter.tensors[multiplier.target]
            with rewriter.insert_before(quantizer):
                parameter = rewriter.make_constant(f"{multiplier.target}_{name}", folded)
        rewriter.update_arguments(quantizer, **{f"norm_{name}": parameter})
    rewriter.update_arguments(quantizer, multiplier=None)


def _fuse_norm_into_residual(rewriter: GraphRewriter, norm: fx.Node, linear: fx.Node, quantizer: fx.Node) -> None:
    """Let `linear` recompute its LayerNorm residual from the mean and rstd of `quantizer`, so it is never stored."""
    biases = [rewriter.get_constant_argument(node, "bias") for node in (norm, linear)]
    present_biases = [bias.float() for bias in biases if bias is not None]
    total_bias = torch.stack(present_biases).sum(0) if present_biases else None
    bias_name = get_argument(linear, "weight").target.removesuffix("weight") + "bias"
    with rewriter.insert_before(linear):
        bias = rewriter.make_constant(bias_name, total_bias)
        moments = rewriter.make_proxy(quantizer)[MOMENTS_OUTPUT_INDEX]
    rewriter.update_arguments(
        linear,
        bias=bias,
        residual_moments=moments,
        residual=get_argument(norm, "x"),
        residual_gain=get_argument(norm, "weight"),
    )


def _replace_remaining_norms(rewriter: GraphRewriter, dtype: torch.dtype) -> None:
    """Run norms that feed float layers through `quantize_rows` with float output: one kernel instead of three."""
    for norm in find_calls(rewriter.graph, ops.norm):
        with rewriter.insert_before(norm):
            result = ops.quantize_rows(
                x=rewriter.make_proxy(get_argument(norm, "x")),
                multiplier=None,
                hadamard=0,
                dynamic=False,
                zero_point=0,
                dtype=dtype,
                norm_weight=rewriter.make_proxy(get_argument(norm, "weight")),
                norm_bias=rewriter.make_proxy(get_argument(norm, "bias")),
                eps=get_argument(norm, "eps"),
                centered=get_argument(norm, "centered"),
            )
            normalized: Value = result[0]
        rewriter.replace_node(norm, normalized)
