"""Read-only queries on the nodes of a traced or lowered FX graph."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from octavo.ops.registry import REFERENCE_IMPLEMENTATIONS

# The only `node.meta` key: the qualified name of the module whose forward created the node.
MODULE_NAME_KEY = "module"

# Constants of any other dtype hold quantized values or block scales, and are never cast.
UNQUANTIZED_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def find_calls(graph: fx.Graph, target: Any) -> list[fx.Node]:
    """Return the nodes that call `target`, in execution order."""
    return [node for node in graph.nodes if node.target is target]


@functools.cache
def get_parameter_defaults(target: Any) -> dict[str, Any]:
    """Map each parameter of an Octavo operator or `F.linear` to its default value. Empty for any other target."""
    if target is F.linear:
        return {"input": None, "weight": None, "bias": None}
    if target in REFERENCE_IMPLEMENTATIONS:
        return {argument.name: argument.default_value for argument in target._schema.arguments}
    return {}


def normalize_to_kwargs(node: fx.Node) -> None:
    """Convert the positional arguments of an Octavo operator or `F.linear` to keyword arguments."""
    parameter_names = get_parameter_defaults(node.target)
    if parameter_names:
        node.kwargs = {**dict(zip(parameter_names, node.args)), **node.kwargs}
        node.args = ()


def get_argument(node: fx.Node, name: str) -> Any:
    """Return the argument `name` of an Octavo operator or `F.linear`, or its default if the call omits it.

    Raises:
        KeyError: if the operator has no parameter `name`.
    """
    defaults = get_parameter_defaults(node.target)
    if name not in defaults:
        raise KeyError(f"the operator of node {node.name} has no parameter {name!r}")
    return node.kwargs.get(name, defaults[name])


def get_binary_operands(node: fx.Node, target: Any) -> tuple[fx.Node, fx.Node] | None:
    """Return both operands if `node` applies `target` to two different tensors, and None otherwise."""
    if node.target is not target or len(node.all_input_nodes) != 2:
        return None
    left, right = node.all_input_nodes
    return left, right


def get_module_name(node: fx.Node) -> str:
    """Return the checkpoint's name of the module that created `node`, or "" if no submodule did."""
    return node.meta.get(MODULE_NAME_KEY, "")


def set_module_name(node: fx.Node, module_name: str) -> None:
    node.meta[MODULE_NAME_KEY] = module_name


def get_node_label(node: fx.Node) -> str:
    """Return the key of the node's output in a `dump` file."""
    return f"{get_module_name(node)}/{node.name}"


def get_constant_dtype(constant: fx.Node, dtype: torch.dtype) -> torch.dtype:
    """Return `dtype` for the parameters of embeddings and float linear layers, and float32 for scales and norms."""
    if any(user.target in (F.linear, F.embedding) for user in constant.users):
        return dtype
    return torch.float32


def cast_constant(constant: fx.Node, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast the `tensor` of a `get_attr` node to the dtype that its users read. Quantized tensors are unchanged."""
    if tensor.dtype not in UNQUANTIZED_DTYPES:
        return tensor
    return tensor.to(get_constant_dtype(constant, dtype))


def format_graph(graph: fx.Graph) -> str:
    """Format each call as one line, `label = operator(arguments)`, with the labels of `get_node_label`."""
    lines = []
    for node in graph.nodes:
        if not node.op.startswith("call"):
            continue
        arguments = [_format_argument(value) for value in node.args]
        arguments += [f"{name}={_format_argument(value)}" for name, value in node.kwargs.items() if value is not None]
        function_name = getattr(node.target, "__name__", node.target).removesuffix(".default")
        lines.append(f"{get_node_label(node)} = {function_name}({', '.join(arguments)})\n")
    return "".join(lines)


def _format_argument(value: Any) -> str:
    named = fx.node.map_arg(value, lambda node: str(node.target) if node.op == "get_attr" else node.name)
    return str(named).replace("'", "")
