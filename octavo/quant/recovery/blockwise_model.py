"""A traced decoder as one module per block, which is the unit that FSDP shards."""

from collections.abc import Mapping

import torch
from torch import Tensor, distributed, nn

from octavo.ops.head import Head
from octavo.quant.graph.specs import BlockSpec
from octavo.quant.graph.traced_model import TracedModel
from octavo.quant.qparams import QParams
from octavo.quant.recovery.straight_through import StraightThroughInterpreter, pack_windows
from octavo.quant.simulation.interpreter import NodeValues


class GraphBlock(nn.Module):
    def __init__(
        self,
        traced: TracedModel,
        spec: BlockSpec,
        weights: Mapping[str, nn.Module],
        qparams: QParams,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self._traced = traced
        self._spec = spec
        self._qparams = qparams
        self._dtype = dtype
        self.weights = {name: weights[name] for name in spec.constant_names}
        self._weight_modules = nn.ModuleList(self.weights.values())  # a ModuleDict rejects names that contain dots

    def forward(self, inputs: NodeValues, windows: Tensor) -> NodeValues:
        interpreter = StraightThroughInterpreter(
            self._traced,
            self._spec,
            {name: weight() for name, weight in self.weights.items()},
            self._qparams,
            window_length=windows.shape[1],
            device=windows.device,
            dtype=self._dtype,
        )
        return interpreter.run(self._spec.nodes, inputs)


class BlockwiseModel(nn.Module):
    """Maps [num_windows, window_length] token ids to the operands of the LM head. Empty `qparams` give float."""

    def __init__(
        self, traced: TracedModel, weights: Mapping[str, nn.Module], qparams: QParams, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self._traced = traced
        self.blocks = [GraphBlock(traced, spec, weights, qparams, dtype) for spec in traced.blocks]
        self._block_modules = nn.ModuleList(self.blocks)

    def shard_to(self, device: torch.device) -> None:
        """Move the model to `device`. In a process group, FSDP shards it and gathers one block at a time."""
        if not distributed.is_initialized():
            self.to(device)
            return
        from torch.distributed.fsdp import fully_shard  # deferred: slow to import

        mesh = distributed.init_device_mesh(device.type, (distributed.get_world_size(),))
        for transformer_block in self.blocks[1:-1]:
            fully_shard(transformer_block, mesh=mesh)
        # The root keeps the embedding and the head, which may be tied. The loss reads the head after `forward`.
        fully_shard(self, mesh=mesh, reshard_after_forward=False)

    def forward(self, windows: Tensor) -> Head:
        values: NodeValues = {self._traced.input_node: pack_windows(windows)}
        for block in self.blocks:
            values = block(values, windows)
        return values[self._traced.logits_node]
