"""Making float GEMM results independent of where the weights were loaded."""

import operator

import torch
import torch.nn.functional as F
from torch import fx

ALIGNMENT_BYTES = 64  # the alignment of PyTorch's CPU allocator
LINEAR_TARGETS = (F.linear, torch.ops.aten.linear.default)


def align_linear_weights(module: fx.GraphModule) -> None:
    """Move each unaligned weight of a float linear layer to aligned memory, in place.

    A single-row GEMM on a CPU sums in an order that depends on the weight's address, and files do not align tensors.
    """
    for node in module.graph.find_nodes(op="get_attr"):
        if any(user.target in LINEAR_TARGETS for user in node.users):
            tensor = operator.attrgetter(node.target)(module)
            if tensor.data_ptr() % ALIGNMENT_BYTES:
                tensor.data = tensor.data.clone()
