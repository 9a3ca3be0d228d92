"""A decoder's graph without its last GEMM, for the losses that never materialize all logits."""

import copy
from typing import Any, cast

import torch.nn.functional as F
from torch import Tensor, fx

from octavo import ops
from octavo.ops.head import Head
from octavo.ops.reference.linear import dequantize_int4_weight
from octavo.quant.graph.analysis import get_argument


def split_head(module: fx.GraphModule) -> fx.GraphModule:
    """Return a module that shares the tensors of `module`, and outputs the fields of a `Head` instead of logits."""
    graph = copy.deepcopy(module.graph)
    output = graph.output_node()
    output.args = (tuple(_get_head_operands(output.all_input_nodes[0])),)
    graph.eliminate_dead_code()
    return fx.GraphModule(module, graph)


def _get_head_operands(logits: fx.Node) -> Head:
    """Return a `Head` of the nodes from which `logits` is computed, at any qlevel."""
    if logits.target is F.linear:
        return Head(get_argument(logits, "input"), get_argument(logits, "weight"), get_argument(logits, "bias"))
    if logits.target is ops.linear_w4a16:
        names = ("x", "weight", "scales", "zero_points", "group_size")
        with logits.graph.inserting_before(logits):
            weight = logits.graph.call_function(_dequantize_head, kwargs={name: logits.kwargs[name] for name in names})
        return Head(get_argument(logits, "x"), cast(Tensor, weight), get_argument(logits, "bias"))
    gemm = get_argument(logits, "sums") if logits.target is ops.rescale else logits
    return Head(
        hidden=get_argument(gemm, "codes"),
        weight=get_argument(gemm, "weight"),
        bias=get_argument(logits, "bias"),
        row_scale=get_argument(logits, "row_scale"),
        column_scale=get_argument(logits, "column_scale"),
    )


def _dequantize_head(x: Tensor, **weight_arguments: Any) -> Tensor:
    """Return an INT4 head's weight in the dtype of its input `x`. The loss kernels take no INT4 operand."""
    return dequantize_int4_weight(**weight_arguments).to(x.dtype)
