"""The subgraph between two consecutive attention nodes, extracted as a function that every block can share."""

import operator
from collections.abc import Callable

import torch
from torch import Tensor, fx

from octavo.ops.registry import REFERENCE_IMPLEMENTATIONS


def _is_graph_input(node: fx.Node) -> bool:
    """Return whether `node` is a constant, an argument of the graph, or a field of an argument."""
    if node.target in (getattr, operator.getitem):
        return _is_graph_input(node.all_input_nodes[0])
    return node.op in ("placeholder", "get_attr")


class Region:
    """The nodes strictly between `start_node` and `end_node`.

    Attributes:
        function: Maps the inputs, followed by `constants`, to the list of values that later nodes read.
        constants: The region's weights, scales and zero points. As arguments, they keep `function` the same for all
            blocks.
        signature: Equal for regions that can share one compiled function.
    """

    def __init__(self, module: fx.GraphModule, start_node: fx.Node, end_node: fx.Node) -> None:
        self._end_node = end_node
        self._nodes = [
            node for node in module.graph.nodes if start_node < node < end_node and not _is_graph_input(node)
        ]
        self._output_nodes = [node for node in self._nodes if any(user not in self._nodes for user in node.users)]

        constant_nodes = [node for node in self._find_external_nodes() if node.op == "get_attr"]
        zero_points = {node: node.kwargs["zero_point"] for node in self._nodes if "zero_point" in node.kwargs}
        self.constants: list[Tensor] = [operator.attrgetter(str(node.target))(module) for node in constant_nodes]
        self.constants += [torch.tensor([zero_point], dtype=torch.float32) for zero_point in zero_points.values()]

        self.function = self._extract_function(constant_nodes, list(zero_points))
        constant_types = [(constant.shape, constant.dtype) for constant in self.constants]
        self.signature = repr((self.function.code, constant_types))

    def _find_external_nodes(self) -> list[fx.Node]:
        """Return the nodes outside the region that it reads, in order of first use."""
        producers = dict.fromkeys(producer for node in self._nodes for producer in node.all_input_nodes)
        return [producer for producer in producers if producer not in self._nodes]

    def find_input_nodes(self) -> list[fx.Node]:
        """Return the non-constant nodes that the region reads. They change when an earlier region is replaced."""
        return [node for node in self._find_external_nodes() if node.op != "get_attr"]

    def find_kv_cache_nodes(self) -> list[fx.Node]:
        """Return the inputs that are KV caches or scale caches."""
        caches = [node.kwargs.get(name) for node in self._nodes for name in ("layer", "scale_cache")]
        return [node for node in self.find_input_nodes() if node in caches]

    def _extract_function(self, constant_nodes: list[fx.Node], zero_point_users: list[fx.Node]) -> fx.GraphModule:
        """Copy the region to a new graph. Its nodes are named by index, so that all blocks generate the same code."""
        graph = fx.Graph()
        argument_nodes = self.find_input_nodes() + constant_nodes
        copies = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(argument_nodes)}
        zero_points = {node: graph.placeholder(f"zero_point_{index}") for index, node in enumerate(zero_point_users)}
        for index, node in enumerate(self._nodes):
            args = fx.node.map_arg(node.args, copies.__getitem__)
            kwargs = dict(fx.node.map_arg(node.kwargs, copies.__getitem__))
            if node in zero_points:
                kwargs["zero_point"] = zero_points[node]
            # Unlike an operator's schema, its reference implementation accepts a tensor as the zero point.
            target = REFERENCE_IMPLEMENTATIONS.get(node.target, node.target)
            copies[node] = graph.create_node(node.op, target, args, kwargs, name=f"value_{index}")
        graph.output([graph.call_method("contiguous", (copies[node],)) for node in self._output_nodes])
        return fx.GraphModule({}, graph)

    def replace_with_call(self, compiled_function: Callable[..., list[Tensor]]) -> None:
        """Replace the region's nodes with one call of `compiled_function`, which is equivalent to `function`."""
        graph = self._end_node.graph
        constants = self.constants

        def run_region(*inputs: Tensor) -> list[Tensor]:
            return compiled_function(*inputs, *constants)

        with graph.inserting_before(self._end_node):
            call_node = graph.call_function(run_region, tuple(self.find_input_nodes()))
            for index, output_node in enumerate(self._output_nodes):
                result_node = graph.call_function(operator.getitem, (call_node, index))
                output_node.replace_all_uses_with(result_node, lambda user: user not in self._nodes)
        for node in reversed(self._nodes):
            graph.erase_node(node)
