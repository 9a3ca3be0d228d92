"""In-place editing of an FX graph and of the constants that it reads."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx

from octavo.quant.graph.analysis import (
    cast_constant,
    get_argument,
    get_constant_dtype,
    get_module_name,
    normalize_to_kwargs,
    set_module_name,
)


class GraphRewriter:
    """Edits `graph` and `tensors`, which holds the value of each `get_attr` node by name.

    Inside `insert_before`, calling an operator on the results of `make_proxy` and `make_constant` adds a node.
    This is the proxy implementation of `octavo.quant.lowering.level.Backend`.
    """

    def __init__(self, graph: fx.Graph, tensors: dict[str, Tensor]) -> None:
        self.graph = graph
        self.tensors = tensors
        self._tracer = fx.proxy.GraphAppendingTracer(graph)

    @contextmanager
    def insert_before(self, node: fx.Node) -> Iterator[None]:
        """Insert new nodes before `node`, and attribute them to its module."""
        predecessor = node.prev
        with self.graph.inserting_before(node):
            yield
        inserted = predecessor.next
        while inserted is not node:
            normalize_to_kwargs(inserted)
            set_module_name(inserted, get_module_name(node))
            inserted = inserted.next

    def make_proxy(self, node: fx.Node | None) -> Any:
        return None if node is None else fx.Proxy(node, self._tracer)

    def make_constant(self, name: str, tensor: Tensor | None) -> Any:
        """Store `tensor` as `name` and return the proxy of a new `get_attr` node, or None if `tensor` is None."""
        if tensor is None:
            return None
        self.tensors[name] = tensor
        return self.make_proxy(self.graph.create_node("get_attr", name))

    def get_parameter(self, name: str) -> Tensor:
        return self.tensors[name]

    def get_constant_argument(self, node: fx.Node, name: str) -> Tensor | None:
        """Return the value of the constant that `node` takes as its optional argument `name`."""
        constant = get_argument(node, name)
        return None if constant is None else self.tensors[constant.target]

    def update_arguments(self, node: fx.Node, **arguments: Any) -> None:
        """Set keyword arguments of `node` to nodes, proxies or literals."""
        for name, value in arguments.items():
            node.update_kwarg(name, value.node if isinstance(value, fx.Proxy) else value)

    def replace_node(self, node: fx.Node, replacement: fx.Node | fx.Proxy) -> None:
        node.replace_all_uses_with(replacement.node if isinstance(replacement, fx.Proxy) else replacement)
        self.graph.erase_node(node)

    def build_module(self, dtype: torch.dtype) -> fx.GraphModule:
        """Remove dead code and unused tensors, cast the float constants, and return the graph as a module."""
        self.graph.eliminate_dead_code()
        constants: dict[str, Tensor] = {}
        # Keyed by identity, so that a tied head and its embedding stay one tensor.
        cast_tensors: dict[tuple[int, torch.dtype], Tensor] = {}
        for node in self.graph.find_nodes(op="get_attr"):
            tensor = self.tensors[node.target]
            key = (id(tensor), get_constant_dtype(node, dtype))
            if key not in cast_tensors:
                cast_tensors[key] = cast_constant(node, tensor, dtype).contiguous()
            constants[node.target] = cast_tensors[key]
        return fx.GraphModule(constants, self.graph, "Graph")
