"""Sensitivity analysis: the KL divergence of a quantized model from its float model, in total and by operator."""

import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from octavo.ops.head import Head
from octavo.ops.loss import kl_divergence
from octavo.ops.step import Batch, Sample, iter_batches
from octavo.quant.graph.analysis import UNQUANTIZED_DTYPES, get_constant_dtype
from octavo.quant.graph.folding import fold_float_weights
from octavo.quant.graph.specs import AttentionSpec, LinearSpec
from octavo.quant.graph.traced_model import TracedModel
from octavo.quant.lowering.levels import FakeQuantLevel
from octavo.quant.qparams import QParams
from octavo.quant.simulation.fake_quant import ClippingCounter, EagerBackend, FakeQuantRunner, create_overrides
from octavo.quant.simulation.interpreter import Interpreter, NodeObserver, NodeValues
from octavo.quant.simulation.kl_estimator import estimate_kl_sums
from octavo.quant.simulation.predictions import EncoderOutput
from octavo.utils.logging import track_progress

BATCH_TOKENS = 1024  # bounds the activations that the backward pass keeps
MIN_SQUARED_NORM = 1e-30


class LayerSensitivity(NamedTuple):
    """The field names are keys of `inspect`'s result."""

    kl: float  # estimated KL divergence of the model's output if only this operator is quantized
    error: float  # relative L2 error of the operator's own output
    clipped: float | None  # fraction of its input outside a static range
    outlier_before: float | None  # largest channel absmax of its input, divided by the median
    outlier_after: float | None  # the same after smoothing and rotation


class _OutlierObserver:
    """Tracks the absmax of each channel."""

    def __init__(self) -> None:
        self._channel_amax = torch.tensor(0.0)

    def update(self, x: Tensor) -> None:
        self._channel_amax = x.abs().amax(0).float().maximum(self._channel_amax)

    def compute_ratio(self) -> float | None:
        """Return the largest channel absmax divided by the median, or None if the median is 0."""
        median = float(self._channel_amax.median())
        return float(self._channel_amax.max()) / median if median else None


class _SensitivityAccumulator:
    """One operator's sums over all batches."""

    def __init__(self) -> None:
        self.kl_sum = 0.0
        self.float_input = _OutlierObserver()
        self.transformed_input = _OutlierObserver()
        self._squared_error = 0.0
        self._squared_norm = 0.0

    def add_error(self, error: Tensor, reference: Tensor) -> None:
        self._squared_error += float(error.float().square().sum())
        self._squared_norm += float(reference.float().square().sum())

    def add_head(self, quantized: Head, reference: Head) -> None:
        """Add a decoder's head, whose KL divergence is computed exactly because no operator follows it."""
        self.kl_sum += float(kl_divergence(quantized, reference).sum())
        for rows in reference.iter_chunks():
            logits = reference.select_rows(rows).compute_logits()
            self.add_error(quantized.select_rows(rows).compute_logits() - logits, logits)

    def summarize(self, num_predictions: int, clipped_fraction: float | None) -> LayerSensitivity:
        return LayerSensitivity(
            kl=self.kl_sum / num_predictions,
            error=math.sqrt(self._squared_error / max(self._squared_norm, MIN_SQUARED_NORM)),
            clipped=clipped_fraction,
            outlier_before=self.float_input.compute_ratio(),
            outlier_after=self.transformed_input.compute_ratio(),
        )


class _FloatModel:
    """Runs a float graph differentiably, with any operators fake-quantized. Moves each weight to the device on use."""

    def __init__(
        self, traced: TracedModel, weights: Mapping[str, Tensor], level: FakeQuantLevel, device: torch.device
    ) -> None:
        self.traced = traced
        self._weights = weights
        self._level = level
        self._device = device

    def run(
        self,
        batch: Batch,
        quantized_names: Collection[str] = (),
        *,
        observer: NodeObserver | None = None,
        keep_values: bool = False,
    ) -> NodeValues:
        """Return the node values, in which that of a decoder's `traced.logits_node` is a `Head`."""
        overrides = create_overrides(self.traced, self._level, quantized_names)
        for node in self.traced.graph.find_nodes(op="get_attr"):
            overrides[node] = functools.partial(self._load_weight, node)
        nodes = [node for block in self.traced.blocks for node in block.nodes]
        interpreter = Interpreter({}, overrides=overrides, use_reference_ops=True)
        return interpreter.run(nodes, {self.traced.input_node: batch}, observer=observer, keep_values=keep_values)

    def _load_weight(self, node: fx.Node, values: NodeValues) -> Tensor:
        weight = self._weights[str(node.target)]
        # Autograd cannot save a tensor that was created in inference mode.
        return weight.to(self._device, get_constant_dtype(node, self._level.dtype), copy=weight.is_inference())


class SensitivityAnalyzer:
    """Compares a quantized model with the float model that it was calibrated from."""

    def __init__(
        self,
        traced: TracedModel,
        float_weights: Mapping[str, Tensor],
        quantized_weights: Mapping[str, Tensor],
        qparams: QParams,
        device: torch.device,
        dtype: torch.dtype,
        encoder_output: EncoderOutput | None = None,
    ) -> None:
        """A decoder ignores `encoder_output`. By default, an encoder's outputs are answer spans."""
        self.traced = traced
        self._encoder_output = encoder_output or EncoderOutput()
        self._is_embedding = not traced.is_causal and self._encoder_output.output_type == "embedding"
        self.quantized_names = frozenset([*qparams.linears, *qparams.attentions])
        self._quantized_weights = quantized_weights
        self._qparams = qparams
        self._device = device
        self._dtype = dtype
        level = FakeQuantLevel(EagerBackend(quantized_weights, device), qparams, dtype)
        folded_weights = fold_float_weights(traced, float_weights, qparams)
        # `recover` trains norms and biases too, so the artifact's own values apply.
        folded_weights |= {name: x for name, x in quantized_weights.items() if x.dtype in UNQUANTIZED_DTYPES}
        self._reference = _FloatModel(traced, float_weights, level, device)
        self._folded = _FloatModel(traced.with_gelu(qparams.gelu), folded_weights, level, device)

    @torch.no_grad()
    def iter_predictions(
        self, samples: Sequence[Sample], quantized_names: Collection[str]
    ) -> Iterator[tuple[Head, Head]]:
        """Yield each sample's predictions with `quantized_names` fake-quantized, and those of the float model."""
        for batch_samples, batch in self._iter_batches(samples):
            quantized = self._folded.run(batch, quantized_names)[self._folded.traced.logits_node]
            reference = self._reference.run(batch)[self.traced.logits_node]
            yield from zip(
                self._split_by_sample(quantized, batch_samples), self._split_by_sample(reference, batch_samples)
            )

    def compute_kl(self, samples: Sequence[Sample], quantized_names: Collection[str]) -> float:
        """Return the mean KL divergence from the float model with `quantized_names` fake-quantized."""
        predictions = self.iter_predictions(samples, quantized_names)
        divergences = [self.compute_divergence(quantized, reference) for quantized, reference in predictions]
        return torch.cat(divergences).mean().item()

    def compute_divergence(self, quantized: Head, reference: Head) -> Tensor:
        """Return the KL divergence of each prediction of one sample from `iter_predictions`."""
        if self._is_embedding:
            return (quantized.hidden - reference.hidden).square().sum(1) / 2
        return kl_divergence(quantized, reference)

    @torch.inference_mode(False)
    @torch.no_grad()
    def compute_layer_sensitivities(self, samples: Sequence[Sample]) -> dict[str, LayerSensitivity]:
        """Return the sensitivity of each quantized operator."""
        traced = self._folded.traced
        all_specs: list[LinearSpec | AttentionSpec] = [*traced.linears.values(), *traced.attentions.values()]
        specs = sorted((spec for spec in all_specs if spec.name in self.quantized_names), key=lambda spec: spec.node)
        accumulators = {spec.name: _SensitivityAccumulator() for spec in specs}
        counter = ClippingCounter(self._qparams, self._device, self._dtype, weights=self._quantized_weights)
        generator = torch.Generator(self._device).manual_seed(0)
        num_predictions = 0
        for batch_samples, batch in track_progress(list(self._iter_batches(samples)), "measuring sensitivity"):
            self._observe_float_inputs(batch, accumulators)
            with torch.enable_grad():
                values = self._folded.run(batch, observer=_require_embedding_grad, keep_values=True)
                heads = self._split_by_sample(values[traced.logits_node], batch_samples)
            errors = self._measure_output_errors(specs, values, counter, accumulators)
            outputs = {spec.name: values[spec.node] for spec in specs}
            lengths = [len(sample.tokens) for sample in batch_samples]
            kl_sums = estimate_kl_sums(heads, outputs, errors, lengths, generator, is_gaussian=self._is_embedding)
            num_predictions += sum(head.num_tokens for head in heads)
            for name, kl_sum in kl_sums.items():
                accumulators[name].kl_sum += kl_sum
            del values, heads, outputs, errors  # free this batch's activations before the next forward pass
        clipped_fractions = counter.clipped_fractions
        return {
            name: accumulator.summarize(num_predictions, clipped_fractions.get(name))
            for name, accumulator in accumulators.items()
        }

    def _observe_float_inputs(self, batch: Batch, accumulators: Mapping[str, _SensitivityAccumulator]) -> None:
        """Record each quantized linear layer's input in the float model, before any smoothing or rotation."""
        names = {self.traced.linears[name].node: name for name in self._qparams.linears}

        def observe_node(node: fx.Node, value: Any) -> None:
            for user in node.users:
                if user in names and self.traced.linears[names[user]].input is node:
                    accumulators[names[user]].float_input.update(value)

        self._reference.run(batch, observer=observe_node)

    def _measure_output_errors(
        self,
        specs: Sequence[LinearSpec | AttentionSpec],
        values: NodeValues,
        level: FakeQuantLevel,
        accumulators: Mapping[str, _SensitivityAccumulator],
    ) -> dict[str, Tensor]:
        """Quantize each operator alone on its float inputs. Returns the output errors, except a decoder head's."""
        runner = FakeQuantRunner(level)
        errors = {}
        for spec in specs:
            accumulator = accumulators[spec.name]
            if isinstance(spec, LinearSpec):
                accumulator.transformed_input.update(level.transform_input(spec.name, values[spec.input]))
            if isinstance(spec, LinearSpec) and isinstance(values[spec.node], Head):
                accumulator.add_head(runner.compute_head(spec, values), values[spec.node])
            else:
                errors[spec.name] = runner.compute_output(spec, values) - values[spec.node]
                accumulator.add_error(errors[spec.name], values[spec.node])
        return errors

    def _iter_batches(self, samples: Sequence[Sample]) -> Iterator[tuple[list[Sample], Batch]]:
        return iter_batches(samples, BATCH_TOKENS, self.traced.is_causal, self._device)

    def _split_by_sample(self, output: Head | Tensor, samples: Sequence[Sample]) -> list[Head]:
        """Split a decoder's `Head` or an encoder's output into one `Head` per sample, with a row per prediction."""
        lengths = [len(sample.tokens) for sample in samples]
        if isinstance(output, Head):
            return [output._replace(hidden=hidden) for hidden in output.hidden.split(lengths)]
        return [self._encoder_output.create_predictions(rows) for rows in output.split(lengths)]


def _require_embedding_grad(node: fx.Node, value: Any) -> None:
    if node.target is F.embedding:
        value.requires_grad_()
