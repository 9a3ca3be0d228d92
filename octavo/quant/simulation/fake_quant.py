"""Eager fake quantization: qlevel 2 applied to selected operators of a float graph, through interpreter overrides."""

import functools
from collections import Counter
from collections.abc import Collection, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from octavo.ops.head import Head
from octavo.ops.reference.quantize import apply_scale
from octavo.quant.graph.analysis import get_argument, get_module_name
from octavo.quant.graph.specs import AttentionSpec, LinearSpec
from octavo.quant.graph.traced_model import TracedModel
from octavo.quant.lowering.level import AttentionInputs, get_zero_point
from octavo.quant.lowering.levels import FakeQuantLevel
from octavo.quant.qparams import QParams
from octavo.quant.simulation.interpreter import NodeOverride, NodeValues, call_node

# A value counts as clipped beyond `qmax` plus this many LSBs, which covers rounding and INT8's -128.
CLIPPING_MARGIN = 1.5


class EagerBackend:
    """The tensor implementation of `Backend`. It reads `weights` at each use, and moves constants to `device`."""

    def __init__(self, weights: Mapping[str, Tensor], device: torch.device) -> None:
        self._weights = weights
        self._device = device

    def get_parameter(self, name: str) -> Tensor:
        return self._weights[name]

    def make_constant(self, name: str, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.to(self._device)


class FakeQuantRunner:
    """Computes the fake-quantized outputs of a float graph's operators from the values of their inputs."""

    def __init__(self, level: FakeQuantLevel) -> None:
        self._level = level
        self._cached_input: tuple[Tensor, object, Tensor] | None = None  # float input, scheme, prepared input

    def compute_output(self, spec: LinearSpec | AttentionSpec, values: NodeValues) -> Tensor:
        """Return the operator's output. An attention without qparams runs in float, through `level.attend`."""
        if isinstance(spec, LinearSpec):
            return self._level.apply_linear(spec, self._prepare_input(spec, values))
        inputs = get_attention_inputs(spec, values)
        if spec.name in self._level.qparams.attentions:
            return self._level.apply_attention(spec, inputs)
        return self._level.attend(spec, inputs)

    def compute_head(self, spec: LinearSpec, values: NodeValues) -> Head:
        """Return the fake-quantized operands of the last linear layer."""
        hidden = self._prepare_input(spec, values)
        return Head(hidden, self._level.dequantize_weight(spec.name), self._level.make_float_bias(spec))

    def _prepare_input(self, spec: LinearSpec, values: NodeValues) -> Tensor:
        """Quantize the layer's input, once for consecutive layers of one group."""
        x = values[spec.input]
        scheme = self._level.qparams.linears[spec.name]
        if self._cached_input is not None:
            cached_x, cached_scheme, prepared = self._cached_input
            if cached_x is x and cached_scheme == scheme:
                return prepared
        prepared = self._level.prepare_input(spec.name, x)
        self._cached_input = (x, scheme, prepared)
        return prepared


def create_overrides(traced: TracedModel, level: FakeQuantLevel, names: Collection[str]) -> dict[fx.Node, NodeOverride]:
    """Return interpreter overrides that run the linear layers and attentions `names` through `level`.

    They also make a decoder's `traced.logits_node` yield a `Head`, so that its logits are not materialized.
    """
    runner = FakeQuantRunner(level)
    overrides: dict[fx.Node, NodeOverride] = {}
    for name in names:
        spec = traced.linears.get(name) or traced.attentions[name]
        overrides[spec.node] = functools.partial(runner.compute_output, spec)
    if not traced.is_causal:
        return overrides
    logits_node = traced.logits_node
    if logits_node in overrides:
        overrides[logits_node] = functools.partial(runner.compute_head, traced.linears[get_module_name(logits_node)])
    else:
        overrides[logits_node] = functools.partial(_compute_float_head, logits_node)
    return overrides


def get_attention_inputs(spec: AttentionSpec, values: NodeValues) -> AttentionInputs:
    return AttentionInputs(
        query=values[spec.query], key=values[spec.key], value=values[spec.value], spans=values[spec.spans]
    )


def _compute_float_head(logits_node: fx.Node, values: NodeValues) -> Head:
    if logits_node.target is not F.linear:
        return Head(call_node(logits_node, values), weight=None)
    return Head(
        hidden=values[get_argument(logits_node, "input")],
        weight=values[get_argument(logits_node, "weight")],
        bias=values.get(get_argument(logits_node, "bias")),
    )


class ClippingCounter(FakeQuantLevel):
    """Fake quantization that also counts the values outside each static range.

    `weights`, the quantized weights, are needed only to compute the outputs of linear layers.
    """

    def __init__(
        self, qparams: QParams, device: torch.device, dtype: torch.dtype, *, weights: Mapping[str, Tensor] | None = None
    ) -> None:
        super().__init__(EagerBackend(weights or {}, device), qparams, dtype)
        # Both are keyed by the operator's name and the operand.
        self._clipped_counts: Counter[tuple[str, str]] = Counter()
        self._total_counts: Counter[tuple[str, str]] = Counter()

    @property
    def clipped_fractions(self) -> dict[str, float]:
        """For each operator with a static scale, the largest fraction of clipped values among its operands."""
        fractions: dict[str, float] = {}
        for (name, operand), total_count in self._total_counts.items():
            fraction = self._clipped_counts[name, operand] / total_count
            fractions[name] = max(fraction, fractions.get(name, 0.0))
        return fractions

    def count_linear(self, spec: LinearSpec, values: NodeValues) -> None:
        if self.qparams.linears[spec.name].scale == "static":
            self.quantize_input(spec.name, values[spec.input])

    def count_attention(self, spec: AttentionSpec, values: NodeValues) -> None:
        inputs = AttentionInputs(query=values[spec.query], key=values[spec.key], value=values[spec.value], spans=None)
        self.quantize_attention_inputs(spec, inputs)

    def quantize_static(self, name: str, operand: str, x: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
        scheme = self.qparams.linears.get(name) or self.qparams.attentions[name]
        scaled = apply_scale(x, 1 / scale.to(x.device)) + get_zero_point(zero_point)
        self._clipped_counts[name, operand] += int((scaled.abs() > scheme.number_format.qmax + CLIPPING_MARGIN).sum())
        self._total_counts[name, operand] += x.numel()
        return super().quantize_static(name, operand, x, scale, zero_point)
