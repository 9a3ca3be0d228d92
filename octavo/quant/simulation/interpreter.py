"""The interpreter that runs a graph, or any consecutive slice of its nodes, with hooks.

Calibration, sensitivity analysis, recovery and `dump` all run graphs through it.
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from octavo.ops.registry import REFERENCE_IMPLEMENTATIONS
from octavo.quant.graph.analysis import cast_constant

NodeValues = dict[fx.Node, Any]
NodeOverride = Callable[[NodeValues], Any]  # computes a node's value from the values of earlier nodes
NodeObserver = Callable[[fx.Node, Any], None]  # receives each node and its value


class Interpreter:
    """Runs nodes eagerly. It keeps no state between calls, so one instance serves any number of batches.

    Args:
        constants: the value of each `get_attr` node by name, read when the node runs. See `load_constants`.
        overrides: functions that replace the computation of single nodes.
        use_reference_ops: call the operators' PyTorch reference implementations, which are differentiable.
    """

    def __init__(
        self,
        constants: Mapping[str, Tensor],
        *,
        overrides: Mapping[fx.Node, NodeOverride] | None = None,
        use_reference_ops: bool = False,
    ) -> None:
        self._constants = constants
        self._overrides = overrides or {}
        self._use_reference_ops = use_reference_ops

    def run(
        self,
        nodes: Sequence[fx.Node],
        inputs: NodeValues,
        *,
        observer: NodeObserver | None = None,
        keep_values: bool = False,
    ) -> NodeValues:
        """Run consecutive `nodes`, and return the values that later nodes read, which are the next slice's inputs.

        Args:
            inputs: the values of the earlier nodes that `nodes` read. It is not modified.
            observer: called after each node.
            keep_values: return every value, instead of releasing each after its last user.
        """
        values = dict(inputs)
        for node in nodes:
            values[node] = self._compute_value(node, values)
            if observer is not None:
                observer(node, values[node])
            if not keep_values:
                _release_inputs(node, values)
        return values

    def _compute_value(self, node: fx.Node, values: NodeValues) -> Any:
        if node in self._overrides:
            return self._overrides[node](values)
        if node.op == "get_attr":
            return self._constants[str(node.target)]
        return call_node(node, values, use_reference_ops=self._use_reference_ops)


def call_node(node: fx.Node, values: NodeValues, *, use_reference_ops: bool = False) -> Any:
    """Execute a `call_function` or `call_method` node on the values of its inputs."""
    args: Any = fx.node.map_arg(node.args, values.__getitem__)
    kwargs: Any = fx.node.map_arg(node.kwargs, values.__getitem__)
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    function = REFERENCE_IMPLEMENTATIONS.get(node.target, node.target) if use_reference_ops else node.target
    return function(*args, **kwargs)


def select_live_values(nodes: Sequence[fx.Node], values: NodeValues) -> NodeValues:
    """Return the entries of `values` that a node after `nodes` reads."""
    return {node: value for node, value in values.items() if any(user > nodes[-1] for user in node.users)}


def load_constants(
    nodes: Iterable[fx.Node], weights: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Move the weights that `nodes` read to `device`, and cast the unquantized ones for a `dtype` model."""
    constants = {}
    for node in nodes:
        if node.op == "get_attr":
            name = str(node.target)
            constants[name] = cast_constant(node, weights[name].to(device), dtype)
    return constants


def run_graph_module(module: fx.GraphModule, *inputs: Any, observer: NodeObserver) -> Any:
    """Return `module(*inputs)`, and pass each node with its value to `observer`."""
    graph = module.graph
    constants = {node.target: operator.attrgetter(node.target)(module) for node in graph.find_nodes(op="get_attr")}
    input_values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    body = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    values = Interpreter(constants).run(body, input_values, observer=observer)
    return fx.node.map_arg(graph.output_node().args[0], values.__getitem__)


def _release_inputs(node: fx.Node, values: NodeValues) -> None:
    """Delete the values whose last user is `node`."""
    for source in node.all_input_nodes:
        if max(source.users) is node:
            del values[source]
