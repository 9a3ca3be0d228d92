"""Typed descriptions of the layers and blocks of a traced model."""

from dataclasses import dataclass

from torch import fx

from octavo.quant.graph.analysis import get_argument
from octavo.quant.recipe import LinearScheme


@dataclass(frozen=True)
class LinearSpec:
    """An `F.linear` call, whose weight is `[out_features, in_features]`."""

    name: str  # the checkpoint's module name
    node: fx.Node
    block_index: int | None  # None for the head
    in_features: int
    out_features: int
    residual: fx.Node | None  # the tensor that the output is added to

    @property
    def input(self) -> fx.Node:
        return get_argument(self.node, "input")

    @property
    def weight_name(self) -> str:
        return get_argument(self.node, "weight").target

    @property
    def bias_name(self) -> str | None:
        bias = get_argument(self.node, "bias")
        return None if bias is None else bias.target


@dataclass(frozen=True)
class RopeSpec:
    """The rotary embedding of an attention's query and key."""

    num_pairs: int  # rotated channel pairs per head
    interleaved: bool


@dataclass(frozen=True)
class AttentionSpec:
    """An `ops.attention` call, and the projections that produce its operands."""

    name: str  # the checkpoint's module name
    node: fx.Node
    block_index: int | None
    head_size: int
    num_heads: int
    num_kv_heads: int
    is_causal: bool
    window: int  # the number of keys that a query attends to, or 0 for all
    q_proj: LinearSpec
    k_proj: LinearSpec
    v_proj: LinearSpec
    rope: RopeSpec | None  # if set, `query` and `key` are `ops.rope` nodes

    @property
    def query(self) -> fx.Node:
        return get_argument(self.node, "query")

    @property
    def key(self) -> fx.Node:
        return get_argument(self.node, "key")

    @property
    def value(self) -> fx.Node:
        return get_argument(self.node, "value")

    @property
    def spans(self) -> fx.Node:
        return get_argument(self.node, "spans")

    @property
    def query_width(self) -> int:
        return self.num_heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.num_kv_heads * self.head_size


@dataclass(frozen=True)
class GatedMLPSpec:
    """The product `activation(gate(x)) * up(x)`, which `node` computes."""

    gate: LinearSpec
    up: LinearSpec
    node: fx.Node


@dataclass(frozen=True)
class LinearGroup:
    """Linear layers with one input and one scheme. They share a smoothing vector and an input quantizer."""

    linears: tuple[LinearSpec, ...]
    scheme: LinearScheme
    foldable_producer: fx.Node | None  # the norm or linear layer whose output channels can absorb the smoothing
    source_attention: AttentionSpec | None  # the attention whose output the group reads

    @property
    def name(self) -> str:
        """The name of the first layer."""
        return self.linears[0].name

    @property
    def names(self) -> list[str]:
        return [linear.name for linear in self.linears]

    @property
    def input(self) -> fx.Node:
        return self.linears[0].input


@dataclass(frozen=True)
class BlockSpec:
    """Consecutive nodes that belong to the embedding, to one transformer layer, or to the head."""

    index: int | None  # in the model's `nn.ModuleList`; None for the embedding and the head
    nodes: list[fx.Node]
    linears: list[LinearSpec]
    attentions: list[AttentionSpec]

    @property
    def constant_names(self) -> list[str]:
        """The names of the parameters and buffers that the block reads."""
        return [str(node.target) for node in self.nodes if node.op == "get_attr"]
