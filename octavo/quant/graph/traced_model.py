"""A float model's FX graph, with the layers and patterns that quantization acts on."""

import copy
import itertools
import operator
from collections import defaultdict
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import fx

from octavo import ops
from octavo.quant.graph.analysis import find_calls, get_argument, get_binary_operands, get_module_name
from octavo.quant.graph.specs import AttentionSpec, BlockSpec, GatedMLPSpec, LinearGroup, LinearSpec, RopeSpec
from octavo.quant.recipe import GeluVariant, LinearScheme

GELU_FUNCTIONS = {"erf": "gelu", "tanh": "gelu_tanh"}  # recipe value -> `function` of `ops.activation`

# Operators that may stand between a projection and its attention. Each reads `x` and preserves its shape.
PER_HEAD_OPERATORS = (ops.rope, ops.head_norm)


class TracedModel:
    """The result of `trace`. Passes that rewrite the graph work on a `copy()`, so one instance can be shared.

    Args:
        graph: maps a `Batch` to logits.
        shapes: the shape of each parameter and buffer, by name.
        block_indices: for each module inside a transformer layer, the index of that layer.
    """

    def __init__(self, graph: fx.Graph, shapes: Mapping[str, torch.Size], block_indices: Mapping[str, int]) -> None:
        self.graph = graph
        self.shapes = shapes
        self._block_indices = block_indices
        self.input_node = graph.find_nodes(op="placeholder")[0]
        self.logits_node = graph.output_node().all_input_nodes[0]
        self.linears = {get_module_name(node): self._describe_linear(node) for node in find_calls(graph, F.linear)}
        self.attentions = {
            get_module_name(node): self._describe_attention(node) for node in find_calls(graph, ops.attention)
        }
        self.gated_mlps = self._find_gated_mlps()
        self.blocks = self._split_into_blocks()

    @property
    def is_causal(self) -> bool:
        return any(attention.is_causal for attention in self.attentions.values())

    @property
    def has_gelu(self) -> bool:
        return bool(self._find_gelu_nodes())

    def copy(self) -> "TracedModel":
        """Return an independent copy, with new nodes of the same names."""
        return TracedModel(copy.deepcopy(self.graph), self.shapes, self._block_indices)

    def with_gelu(self, variant: GeluVariant) -> "TracedModel":
        """Return a copy whose GELU activations use `variant`, or this instance if `variant` is "model"."""
        if variant == "model":
            return self
        traced = self.copy()
        for node in traced._find_gelu_nodes():
            node.update_kwarg("function", GELU_FUNCTIONS[variant])
        return traced

    def group_linears(self, schemes: Mapping[str, LinearScheme], block: BlockSpec | None = None) -> list[LinearGroup]:
        """Group the layers named in `schemes` by input and scheme. With `block`, only that block's layers."""
        members = defaultdict(list)
        for linear in self.linears.values() if block is None else block.linears:
            if linear.name in schemes:
                members[linear.input, schemes[linear.name]].append(linear)
        return [
            LinearGroup(
                linears=tuple(linears),
                scheme=scheme,
                foldable_producer=self._find_foldable_producer(linears),
                source_attention=self._get_attention(source),
            )
            for (source, scheme), linears in members.items()
        ]

    def _get_block_index(self, node: fx.Node) -> int | None:
        return self._block_indices.get(get_module_name(node))

    def _get_attention(self, node: fx.Node) -> AttentionSpec | None:
        return self.attentions[get_module_name(node)] if node.target is ops.attention else None

    def _find_gelu_nodes(self) -> list[fx.Node]:
        activations = find_calls(self.graph, ops.activation)
        return [node for node in activations if get_argument(node, "function") in GELU_FUNCTIONS.values()]

    def _describe_linear(self, node: fx.Node) -> LinearSpec:
        out_features, in_features = self.shapes[get_argument(node, "weight").target]
        return LinearSpec(
            name=get_module_name(node),
            node=node,
            block_index=self._get_block_index(node),
            in_features=in_features,
            out_features=out_features,
            residual=_find_residual(node),
        )

    def _describe_attention(self, node: fx.Node) -> AttentionSpec:
        head_size = get_argument(node, "head_size")
        q_proj = self._find_projection(node, "query")
        k_proj = self._find_projection(node, "key")
        if get_argument(node, "window") and not get_argument(node, "causal"):
            raise ValueError(f"{get_module_name(node)} has a sliding window, so it must be causal")
        return AttentionSpec(
            name=get_module_name(node),
            node=node,
            block_index=self._get_block_index(node),
            head_size=head_size,
            num_heads=q_proj.out_features // head_size,
            num_kv_heads=k_proj.out_features // head_size,
            is_causal=get_argument(node, "causal"),
            window=get_argument(node, "window"),
            q_proj=q_proj,
            k_proj=k_proj,
            v_proj=self._find_projection(node, "value"),
            rope=self._describe_rope(node),
        )

    def _find_projection(self, attention: fx.Node, operand: str) -> LinearSpec:
        source = get_argument(attention, operand)
        while source.target in PER_HEAD_OPERATORS:
            source = get_argument(source, "x")
        if source.target is not F.linear:
            raise ValueError(
                f"the {operand} of {get_module_name(attention)} must come from a linear layer, not from {source.name}"
            )
        return self.linears[get_module_name(source)]

    def _describe_rope(self, attention: fx.Node) -> RopeSpec | None:
        query_rotation = _get_rotation(get_argument(attention, "query"))
        key_rotation = _get_rotation(get_argument(attention, "key"))
        if query_rotation != key_rotation:
            raise ValueError(f"the query and key of {get_module_name(attention)} must have the same rotary embedding")
        if query_rotation is None:
            return None
        angles, interleaved = query_rotation
        frequencies = get_argument(angles, "frequencies")
        if frequencies.target is ops.ntk_frequencies:
            frequencies = get_argument(frequencies, "frequencies")
        return RopeSpec(num_pairs=self.shapes[frequencies.target][0], interleaved=interleaved)

    def _find_gated_mlps(self) -> list[GatedMLPSpec]:
        gated_mlps = []
        for node in find_calls(self.graph, operator.mul):
            for activation, up in itertools.permutations(node.all_input_nodes, 2):
                if activation.target is not ops.activation or up.target is not F.linear:
                    continue
                gate = get_argument(activation, "x")
                if gate.target is F.linear and get_argument(gate, "input") is get_argument(up, "input"):
                    gate_spec = self.linears[get_module_name(gate)]
                    gated_mlps.append(GatedMLPSpec(gate=gate_spec, up=self.linears[get_module_name(up)], node=node))
        return gated_mlps

    def _split_into_blocks(self) -> list[BlockSpec]:
        body = [node for node in self.graph.nodes if node.op not in ("placeholder", "output")]
        blocks = []
        for index, members in itertools.groupby(body, self._get_block_index):
            nodes = list(members)
            linears = [self.linears[get_module_name(node)] for node in nodes if node.target is F.linear]
            attentions = [self.attentions[get_module_name(node)] for node in nodes if node.target is ops.attention]
            blocks.append(BlockSpec(index=index, nodes=nodes, linears=linears, attentions=attentions))
        return blocks

    def _find_foldable_producer(self, linears: list[LinearSpec]) -> fx.Node | None:
        """Return the node whose output channels scale the input of `linears`, and no other tensor."""
        source = linears[0].input
        if source.users.keys() != {linear.node for linear in linears}:
            return None
        # Calibration holds one block's weights at a time.
        if self._get_block_index(source) != linears[0].block_index:
            return None
        if source.target is ops.norm:
            return source
        attention = self._get_attention(source)
        if attention is not None:
            producers = [attention.v_proj.node]
        else:
            producers = [mlp.up.node for mlp in self.gated_mlps if mlp.node is source]
        return next((producer for producer in producers if len(producer.users) == 1), None)


def _find_residual(linear: fx.Node) -> fx.Node | None:
    """Return the tensor that the output of `linear` is added to, if that sum is its only user."""
    if len(linear.users) != 1:
        return None
    operands = get_binary_operands(next(iter(linear.users)), operator.add)
    if operands is None:
        return None
    left, right = operands
    return right if left is linear else left


def _get_rotation(node: fx.Node) -> tuple[fx.Node, bool] | None:
    """Return the `angles` and `interleaved` arguments if `node` is an `ops.rope` call."""
    if node.target is not ops.rope:
        return None
    return get_argument(node, "angles"), get_argument(node, "interleaved")
