"""Symbolic tracing of a float model, without global state.

`fx.Tracer` patches `nn.Module.__call__` and `__getattr__` for the whole process, which breaks modules that other
threads run meanwhile. Instead, `trace` runs a private copy of the model whose parameters and buffers are FX proxies.
"""

import copy
import functools
from typing import Any

from torch import fx, nn

from octavo.ops.step import Batch
from octavo.quant.graph.analysis import get_module_name, normalize_to_kwargs, set_module_name
from octavo.quant.graph.traced_model import TracedModel


class _ScopedTracer(fx.proxy.GraphAppendingTracer):
    """Records in each new node the name of the module that is running."""

    def __init__(self, graph: fx.Graph) -> None:
        super().__init__(graph)
        self._module_names = [""]

    def track_modules(self, model: nn.Module) -> None:
        for name, module in model.named_modules():
            module.register_forward_pre_hook(functools.partial(self._enter_module, name))
            module.register_forward_hook(self._exit_module)

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        set_module_name(node, self._module_names[-1])
        normalize_to_kwargs(node)
        return node

    def _enter_module(self, name: str, *hook_arguments: Any) -> None:
        self._module_names.append(name)

    def _exit_module(self, *hook_arguments: Any) -> None:
        self._module_names.pop()


def trace(model: nn.Module) -> TracedModel:
    """Trace `model(batch)` through every submodule, to a graph of functions and named constants.

    The model is not modified and its tensors are not read, so it may be on the meta device.
    """
    graph = fx.Graph()
    tracer = _ScopedTracer(graph)
    batch = tracer.create_proxy("placeholder", "batch", (), {}, type_expr=Batch)
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    proxies = {id(tensor): tracer.create_proxy("get_attr", name, (), {}) for name, tensor in tensors.items()}
    # As the memo of `deepcopy`, `proxies` substitutes each tensor's proxy for its copy.
    proxy_model = copy.deepcopy(model, memo=proxies)
    tracer.track_modules(proxy_model)
    graph.output(proxy_model(batch).node)
    _move_constants_to_first_use(graph)
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    return TracedModel(graph, shapes, _get_block_indices(model))


def _move_constants_to_first_use(graph: fx.Graph) -> None:
    """Move each `get_attr` node into the block that reads it, and erase the unused ones."""
    for constant in graph.find_nodes(op="get_attr"):
        if not constant.users:
            graph.erase_node(constant)
            continue
        first_user = min(constant.users)
        first_user.prepend(constant)
        set_module_name(constant, get_module_name(first_user))


def _get_block_indices(model: nn.Module) -> dict[str, int]:
    """Map the name of each module inside an `nn.ModuleList` to its index in the outermost list."""
    block_indices: dict[str, int] = {}
    for list_name, module_list in model.named_modules():
        if not isinstance(module_list, nn.ModuleList):
            continue
        for index, block in enumerate(module_list):
            for name, _ in block.named_modules(prefix=f"{list_name}.{index}"):
                block_indices.setdefault(name, index)
    return block_indices
