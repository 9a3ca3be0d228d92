"""Lowering: from a traced float model and its qparams to a graph module that runs at one qlevel."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, fx

from octavo import ops
from octavo.errors import InputError
from octavo.ops.dispatch import are_experimental_kernels_enabled
from octavo.ops.formats import require_finite
from octavo.ops.step import CacheShape
from octavo.quant.graph.analysis import get_argument
from octavo.quant.graph.folding import fold_float_weights
from octavo.quant.graph.rewriter import GraphRewriter
from octavo.quant.graph.specs import AttentionSpec, LinearGroup
from octavo.quant.graph.traced_model import TracedModel
from octavo.quant.lowering.fusion import fuse
from octavo.quant.lowering.level import AttentionInputs, CacheInputs, Level, RopeInputs
from octavo.quant.lowering.levels import LEVELS
from octavo.quant.qparams import QParams

FLOAT_QLEVEL = 1
FAKE_QUANT_QLEVEL = 2
FUSED_QLEVEL = 4


class Lowered(NamedTuple):
    graph: fx.GraphModule  # an encoder's takes a `Batch`, and a decoder's a `Batch` and a `Cache`
    cache: CacheShape | None  # None for an encoder
    needs_host: bool = False  # the graph reads tensors on the host, so it cannot be captured in a CUDA graph


def lower(
    traced: TracedModel,
    weights: Mapping[str, Tensor],
    qparams: QParams,
    qlevel: int,
    device: torch.device,
    dtype: torch.dtype,
) -> Lowered:
    """Build the graph of `qlevel` on `device`. No argument is modified.

    Qlevel 1 takes the float `weights`, and the other qlevels take the quantized ones. Operators that are absent from
    `qparams` run in `dtype`, and those whose scheme has no kernel are fake-quantized at qlevels 3 and 4.
    """
    if qlevel == FLOAT_QLEVEL:
        weights = fold_float_weights(traced, weights, qparams)
    else:
        traced = traced.with_gelu(qparams.gelu)
    traced = traced.copy()
    qparams = qparams.with_tensors(_move_to_device(qparams.tensors, device))
    rewriter = GraphRewriter(traced.graph, _move_to_device(weights, device))

    def create_level(name: str) -> Level:
        scheme = qparams.linears.get(name) or qparams.attentions.get(name)
        if scheme is None:
            return LEVELS[FLOAT_QLEVEL](rewriter, qparams, dtype)
        return LEVELS[qlevel if scheme.has_kernel else min(qlevel, FAKE_QUANT_QLEVEL)](rewriter, qparams, dtype)

    cache_shape = None
    if traced.is_causal:
        _hoist_output_row_selection(rewriter, traced)
        cache_shape = _get_cache_shape(traced, create_level)
    _lower_attentions(rewriter, traced, create_level)
    for group in traced.group_linears(qparams.linears):
        _lower_linear_group(rewriter, group, create_level(group.name))
    if qlevel == FUSED_QLEVEL:
        fuse(rewriter, dtype)
    module = rewriter.build_module(dtype)
    return Lowered(module, cache_shape, needs_host=qparams.needs_host or uses_reference_attention(traced, qparams))


def uses_reference_attention(traced: TracedModel, qparams: QParams) -> bool:
    """Whether a GPU has no enabled kernel for the model's attention. The reference reads its spans on the host."""
    has_window = any(spec.window for spec in traced.attentions.values())
    has_token_scales = any(scheme.has_token_scales for scheme in qparams.attentions.values())
    return (has_window or has_token_scales) and not are_experimental_kernels_enabled()


def _move_to_device(tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Move `tensors` to `device` and check that they are finite. Tied tensors stay tied."""
    sources = dict(tensors)  # keeps every tensor alive, so that no `id` is reused
    moved: dict[int, Tensor] = {}
    for name, tensor in sources.items():
        if id(tensor) not in moved:
            moved[id(tensor)] = tensor.to(device)
            require_finite(name, moved[id(tensor)])
    return {name: moved[id(tensor)] for name, tensor in sources.items()}


def _hoist_output_row_selection(rewriter: GraphRewriter, traced: TracedModel) -> None:
    """Select the rows of `Batch.outputs` right after a decoder's last attention, since no later operator mixes rows."""
    last_attention = list(traced.attentions.values())[-1].node
    selections = traced.graph.find_nodes(op="call_method", target="index_select")
    selections = [node for node in selections if node > last_attention and node.args[1] == 0]
    if len(selections) != 1:
        raise ValueError(f"a decoder must select its output rows once after its last attention, got {len(selections)}")
    selection = selections[0]
    hidden_states, _, row_indices = selection.args
    tail = [node for node in traced.graph.nodes if last_attention < node < selection and node is not row_indices]
    tail_inputs = dict.fromkeys(source for node in tail for source in node.all_input_nodes)
    last_attention.prepend(row_indices)
    for source in tail_inputs:
        if source in tail or source.op == "get_attr":
            continue
        with rewriter.insert_before(last_attention.next):
            selected = rewriter.make_proxy(source).index_select(0, rewriter.make_proxy(row_indices))
        source.replace_all_uses_with(selected.node, delete_user_cb=lambda user: user in tail)
    rewriter.replace_node(selection, hidden_states)


def _get_cache_shape(traced: TracedModel, create_level: Callable[[str], Level]) -> CacheShape:
    shapes = {
        CacheShape(
            num_layers=len(traced.attentions),
            num_kv_heads=spec.num_kv_heads,
            head_size=spec.head_size,
            dtype=create_level(name).get_cache_dtype(name),
            has_token_scales=create_level(name).has_scale_cache(name),
        )
        for name, spec in traced.attentions.items()
    }
    if len(shapes) != 1:
        raise InputError("all attention layers must have the same KV cache shape and format")
    return shapes.pop()


def _lower_attentions(rewriter: GraphRewriter, traced: TracedModel, create_level: Callable[[str], Level]) -> None:
    """Replace each attention. A decoder's graph gains a second input, the `Cache`."""
    cache = None
    if traced.is_causal:
        with traced.graph.inserting_after(traced.input_node):
            cache = rewriter.make_proxy(traced.graph.placeholder("cache"))
    for layer_index, spec in enumerate(traced.attentions.values()):
        level = create_level(spec.name)
        with rewriter.insert_before(spec.node):
            cache_inputs = None
            if cache is not None:
                scale_index = len(traced.attentions) + layer_index
                cache_inputs = CacheInputs(
                    cache,
                    kv_cache=cache.layers[layer_index],
                    scale_cache=cache.layers[scale_index] if level.has_scale_cache(spec.name) else None,
                )
            inputs = AttentionInputs(
                query=rewriter.make_proxy(spec.query),
                key=rewriter.make_proxy(spec.key),
                value=rewriter.make_proxy(spec.value),
                spans=rewriter.make_proxy(spec.spans),
                cache=cache_inputs,
                rope=_get_rope_inputs(rewriter, spec),
            )
            output = level.apply_attention(spec, inputs)
        rewriter.replace_node(spec.node, output)


def _get_rope_inputs(rewriter: GraphRewriter, spec: AttentionSpec) -> RopeInputs | None:
    if spec.rope is None:
        return None
    query = get_argument(spec.query, "x")
    key = get_argument(spec.key, "x")
    angles = rewriter.make_proxy(get_argument(spec.query, "angles"))
    has_norms = query.target is ops.head_norm and key.target is ops.head_norm
    if not has_norms or get_argument(query, "eps") != get_argument(key, "eps"):
        return RopeInputs(query=rewriter.make_proxy(query), key=rewriter.make_proxy(key), angles=angles)
    return RopeInputs(
        query=rewriter.make_proxy(get_argument(query, "x")),
        key=rewriter.make_proxy(get_argument(key, "x")),
        angles=angles,
        query_norm_weight=rewriter.make_proxy(get_argument(query, "weight")),
        key_norm_weight=rewriter.make_proxy(get_argument(key, "weight")),
        eps=get_argument(query, "eps"),
    )


def _lower_linear_group(rewriter: GraphRewriter, group: LinearGroup, level: Level) -> None:
    with rewriter.insert_before(group.linears[0].node):
        prepared = level.prepare_input(group.name, rewriter.make_proxy(group.input))
    for spec in group.linears:
        with rewriter.insert_before(spec.node):
            output = level.apply_linear(spec, prepared)
        rewriter.replace_node(spec.node, output)
