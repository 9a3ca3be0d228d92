"""Recording the output of each node of an exported program, under the node's name in the program's listing."""

from typing import Any, NamedTuple

from torch import Tensor, fx

from octavo.quant.export.pt2.bucket import Bucket

# The inputs whose values depend on the caller's choice of pages and masks. The KV caches are `cache_0`, `cache_1`, ...
LAYOUT_INPUTS = ("slots", "pages", "visible", "cache", "spans", "decodes", "lineage")


class NodeOutput(NamedTuple):
    tensor: Tensor  # without padding rows
    token_dim: int | None  # the dimension along which a program pads the tensor, if any


class RecordingInterpreter(fx.Interpreter):
    """Runs a program on one prompt of `num_tokens` tokens.

    Attributes:
        outputs: Each recorded tensor by node name, in graph order.
        layout_names: The nodes that are not recorded, because they compute only indices, masks or views of the cache.
    """

    def __init__(self, module: fx.GraphModule, bucket: Bucket | None, num_tokens: int) -> None:
        super().__init__(module)
        self._num_rows = num_tokens if bucket is None else bucket.tokens
        self._num_tokens = num_tokens
        self._constant_names: set[str] = set()
        self.outputs: dict[str, NodeOutput] = {}
        self.layout_names: set[str] = set()

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        if self._is_layout_node(n):
            self.layout_names.add(n.name)
            return value
        if n.op != "placeholder" and all(source.name in self._constant_names for source in n.all_input_nodes):
            self._constant_names.add(n.name)
        if n.op == "call_function" and isinstance(value, Tensor):
            self._record_output(n, value)
        return value

    def _is_layout_node(self, node: fx.Node) -> bool:
        if node.op == "placeholder":
            return node.name.startswith(LAYOUT_INPUTS)
        are_layout_inputs = [source.name in self.layout_names for source in node.all_input_nodes]
        if not are_layout_inputs:
            return False
        writes_to_cache = are_layout_inputs[0] and node.is_impure()
        return writes_to_cache or all(are_layout_inputs)

    def _record_output(self, node: fx.Node, value: Tensor) -> None:
        token_dim = None
        # A constant has no padding, even if one of its sizes equals the row count.
        is_weight = node.name in self._constant_names and value.ndim > 1
        if self._num_rows in value.shape and not is_weight:
            token_dim = value.shape.index(self._num_rows)
            value = value.narrow(token_dim, 0, self._num_tokens)
        self.outputs[node.name] = NodeOutput(value.to("cpu", copy=True).contiguous(), token_dim)
