"""One block of a traced model, with its weights on the device."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx

from octavo.ops.formats import require_finite
from octavo.quant.algorithms.observers import Observer
from octavo.quant.calibration.calibrator import Observation
from octavo.quant.graph.folding import WeightTransform, fold_smoothing
from octavo.quant.graph.specs import BlockSpec
from octavo.quant.graph.traced_model import TracedModel
from octavo.quant.qparams import LayerQParams, QParams
from octavo.quant.simulation.interpreter import Interpreter, NodeValues, load_constants


class BlockResult(NamedTuple):
    """The part of an artifact that belongs to one block."""

    changed_weights: dict[str, Tensor]  # the quantized weights, and the float weights that folding modified
    unchanged_weights: dict[str, Tensor]
    qparams: dict[str, LayerQParams]  # by module name
    clipped_fractions: dict[str, float]  # by module name: the fraction of held-out values outside the static range


class LoadedBlock:
    """A block's float weights on `device`, and forward passes through the block.

    Attributes:
        groups: The quantized linear layers, grouped by shared input.
        attentions: The quantized attention layers.
        weights: The float weights after the residual rotation. Folding a smoothing vector replaces entries.
    """

    def __init__(
        self,
        traced: TracedModel,
        spec: BlockSpec,
        schemes: QParams,
        weights: Mapping[str, Tensor],
        rotations: Mapping[str, WeightTransform],
        device: torch.device,
    ) -> None:
        self.nodes = [node for node in spec.nodes if node is not traced.logits_node]  # logits are never observed
        self.groups = traced.group_linears(schemes.linears, spec)
        self.attentions = [attention for attention in spec.attentions if attention.name in schemes.attentions]
        self._device = device
        self._checkpoint_weights = {name: weights[name].to(device) for name in spec.constant_names}
        self.weights: dict[str, Tensor] = {}
        for name, weight in self._checkpoint_weights.items():
            require_finite(name, weight)
            self.weights[name] = rotations[name](weight) if name in rotations else weight

    @property
    def quantized_names(self) -> list[str]:
        """The module names of the quantized linear layers and attentions."""
        linear_names = [name for group in self.groups for name in group.names]
        return linear_names + [attention.name for attention in self.attentions]

    def fold_stored_smoothing(self, qparams: QParams) -> None:
        """Fold the smoothing vectors of an earlier calibration into the weights."""
        for group in self.groups:
            smoothing = qparams.get_linear(group.name).folded_smoothing
            if smoothing is not None:
                fold_smoothing(group, smoothing, self.weights)

    def run(
        self, batches: Sequence[NodeValues], dtype: torch.dtype, observations: Sequence[Observation] = ()
    ) -> list[NodeValues]:
        """Run each batch through the float block, update the observers, and return the next block's inputs."""
        return list(self._run_nodes(self.nodes, batches, dtype, observations))

    def observe(self, batches: Sequence[NodeValues], dtype: torch.dtype, observations: Sequence[Observation]) -> None:
        """Update the observers. Runs only as far as the last observed node, and keeps no outputs."""
        last_node = max(observation.node for observation in observations)
        nodes = [node for node in self.nodes if node <= last_node]
        for _ in self._run_nodes(nodes, batches, dtype, observations):
            pass

    def iter_node_values(self, batches: Sequence[NodeValues], dtype: torch.dtype) -> Iterator[NodeValues]:
        """Yield, for each batch, the value of every node of the float block."""
        interpreter = self._create_interpreter(dtype)
        for inputs in batches:
            yield interpreter.run(self.nodes, inputs, keep_values=True)

    def create_result(
        self,
        quantized_weights: Mapping[str, Tensor],
        qparams: Mapping[str, LayerQParams],
        clipped_fractions: Mapping[str, float],
    ) -> BlockResult:
        """Collect the weights to store. A modified float matrix keeps its dtype, and a vector becomes float32."""
        changed_weights = {}
        unchanged_weights = {}
        for name, weight in self.weights.items():
            original = self._checkpoint_weights[name]
            if name in quantized_weights:
                changed_weights[name] = quantized_weights[name]
            elif weight is original:
                unchanged_weights[name] = weight
            else:
                changed_weights[name] = weight.to(original.dtype if weight.ndim == 2 else torch.float32)
        return BlockResult(changed_weights, unchanged_weights, dict(qparams), dict(clipped_fractions))

    def _create_interpreter(self, dtype: torch.dtype) -> Interpreter:
        return Interpreter(load_constants(self.nodes, self.weights, self._device, dtype))

    def _run_nodes(
        self,
        nodes: Sequence[fx.Node],
        batches: Sequence[NodeValues],
        dtype: torch.dtype,
        observations: Sequence[Observation],
    ) -> Iterator[NodeValues]:
        observers: dict[fx.Node, list[Observer]] = defaultdict(list)
        for node, observer in observations:
            observers[node].append(observer)

        def update_observers(node: fx.Node, value: Tensor) -> None:
            for observer in observers.get(node, ()):
                observer.update(value)

        interpreter = self._create_interpreter(dtype)
        for inputs in batches:
            for node, value in inputs.items():  # an observed node may belong to the previous block
                update_observers(node, value)
            yield interpreter.run(nodes, inputs, observer=update_observers)
