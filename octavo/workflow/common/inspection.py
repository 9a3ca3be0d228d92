"""An artifact's formats, sizes and measured errors, for `inspect` and for the report of `run`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor

from octavo.language.checkpoint import Checkpoint
from octavo.ops.head import Head
from octavo.ops.step import Sample
from octavo.quant.artifact.artifact import Artifact
from octavo.quant.artifact.warnings import collect_warnings
from octavo.quant.graph.tracing import trace
from octavo.quant.simulation.predictions import EncoderOutput
from octavo.quant.simulation.sensitivity import LayerSensitivity, SensitivityAnalyzer
from octavo.runtime.model import Model

NUM_TOP_CLASSES = 3
MAX_CONTEXT_TOKENS = 48  # shown before the prediction with the largest KL divergence
BITS_PER_BYTE = 8


class LayerRecord(TypedDict):
    """The last five fields are those of `LayerSensitivity`, and None for a layer that was not measured."""

    name: str
    format: str
    bytes: int
    kl: float | None
    error: float | None
    clipped: float | None
    outlier_before: float | None
    outlier_after: float | None


class ChangedPrediction(TypedDict):
    """A sample's prediction with the largest KL divergence."""

    input: str
    change: float  # the KL divergence
    float: str  # the float model's top tokens, one per line with its probability
    quantized: str


class Inspection(TypedDict):
    bytes: int  # of all weights and qparams
    bits: float | None  # per quantized weight, including the weight scales
    kl: float | None  # mean KL divergence from the float model
    layers: list[LayerRecord]
    changed: list[ChangedPrediction]
    recipe: dict[str, Any]
    warnings: list[str]


def create_sensitivity_analyzer(model: Model, float_checkpoint: Checkpoint) -> SensitivityAnalyzer:
    """Create the analyzer of the quantized `model`. `float_checkpoint` comes from `model.load_float_checkpoint`."""
    network = model.checkpoint.model
    encoder_output = None if network.output_type == "tokens" else EncoderOutput(network.output_type, network.pool)
    return SensitivityAnalyzer(
        traced=trace(model.checkpoint.model),
        float_weights=float_checkpoint.weights,
        quantized_weights=model.checkpoint.weights,
        qparams=model.require_artifact().qparams,
        device=model.device,
        dtype=model.dtype,
        encoder_output=encoder_output,
    )


def summarize_artifact(artifact: Artifact) -> Inspection:
    """Return the formats and sizes, which need no float model and no data."""
    return {
        "bytes": artifact.nbytes,
        "bits": _compute_bits_per_weight(artifact),
        "kl": None,
        "layers": _list_layers(artifact, sensitivities={}),
        "changed": [],
        "recipe": artifact.recipe,
        "warnings": collect_warnings(artifact, artifact.provenance.get("clipped", {})),
    }


def measure_artifact(model: Model, analyzer: SensitivityAnalyzer, samples: Sequence[Sample]) -> Inspection:
    """Return the summary with errors on `samples`. Layers and predictions are sorted by decreasing KL divergence."""
    divergences = []
    changed = []
    for sample, (quantized, reference) in zip(samples, analyzer.iter_predictions(samples, analyzer.quantized_names)):
        divergence = analyzer.compute_divergence(quantized, reference)
        divergences.append(divergence)
        changed.append(_describe_largest_change(model, sample, divergence, quantized, reference))
    return {
        **measure_layers(model.require_artifact(), analyzer, samples),
        "kl": torch.cat(divergences).mean().item(),
        "changed": sorted(changed, key=lambda prediction: prediction["change"], reverse=True),
    }


def measure_layers(artifact: Artifact, analyzer: SensitivityAnalyzer, samples: Sequence[Sample]) -> Inspection:
    """Return the summary with each layer's errors, but without the whole model's `kl` and `changed`."""
    sensitivities = analyzer.compute_layer_sensitivities(samples)
    clipped_fractions = {name: sensitivity.clipped or 0.0 for name, sensitivity in sensitivities.items()}
    return {
        **summarize_artifact(artifact),
        "layers": sorted(_list_layers(artifact, sensitivities), key=lambda layer: layer["kl"] or 0, reverse=True),
        "warnings": collect_warnings(artifact, clipped_fractions),
    }


def _compute_bits_per_weight(artifact: Artifact) -> float | None:
    num_bytes = 0
    num_weights = 0
    for name, scheme in artifact.qparams.linears.items():
        qweight = artifact.weights[f"{name}.weight"]
        num_bytes += qweight.nbytes + artifact.qparams.get_linear(name).weight_scale.nbytes
        num_weights += scheme.number_format.get_unpacked_shape(qweight.shape).numel()
    return BITS_PER_BYTE * num_bytes / num_weights if num_weights else None


def _list_layers(artifact: Artifact, sensitivities: Mapping[str, LayerSensitivity]) -> list[LayerRecord]:
    """Return a record for each quantized operator, and for each float matrix."""
    formats = {}
    for name, linear_scheme in artifact.qparams.linears.items():
        formats[name] = f"{linear_scheme.format} weights" if linear_scheme.weight_only else linear_scheme.format
    for name, attention_scheme in artifact.qparams.attentions.items():
        formats[name] = f"{attention_scheme.format} Q, K, V"
    for key, weight in artifact.weights.items():
        if weight.ndim == 2:
            formats.setdefault(key.removesuffix(".weight"), "float")
    module_bytes: Counter[str] = Counter()
    for key, tensor in {**artifact.weights, **artifact.qparams.tensors}.items():
        module_bytes[key.rpartition(".")[0]] += tensor.nbytes
    records: list[LayerRecord] = []
    for name, format_label in formats.items():
        sensitivity = sensitivities.get(name)
        records.append(
            {
                "name": name,
                "format": format_label,
                "bytes": module_bytes[name],
                "kl": sensitivity.kl if sensitivity else None,
                "error": sensitivity.error if sensitivity else None,
                "clipped": sensitivity.clipped if sensitivity else None,
                "outlier_before": sensitivity.outlier_before if sensitivity else None,
                "outlier_after": sensitivity.outlier_after if sensitivity else None,
            }
        )
    return records


def _describe_largest_change(
    model: Model, sample: Sample, divergence: Tensor, quantized: Head, reference: Head
) -> ChangedPrediction:
    row = int(divergence.argmax())
    context = sample.tokens[: row + 1][-MAX_CONTEXT_TOKENS:] if model.is_causal else sample.tokens
    return {
        "input": model.checkpoint.tokenizer.decode(context),
        "float": _format_top_classes(model, sample, reference, row),
        "quantized": _format_top_classes(model, sample, quantized, row),
        "change": float(divergence[row]),
    }


def _format_top_classes(model: Model, sample: Sample, head: Head, row: int) -> str:
    """Format the most probable next tokens, answer boundaries or labels. An embedding has none."""
    if model.checkpoint.model.output_type == "embedding":
        return ""
    probabilities = head.select_rows(slice(row, row + 1)).compute_logits()[0].softmax(0)
    top = probabilities.topk(min(NUM_TOP_CLASSES, head.vocab_size))
    return "\n".join(
        f"{probability:.1%} {_get_class_name(model.checkpoint, sample, index)!r}"
        for index, probability in zip(top.indices.tolist(), top.values.tolist())
    )


def _get_class_name(checkpoint: Checkpoint, sample: Sample, index: int) -> str:
    if checkpoint.model.output_type == "tokens":
        return checkpoint.tokenizer.decode([index])
    if checkpoint.model.output_type == "span":
        return checkpoint.tokenizer.decode([sample.tokens[index]])
    return checkpoint.config.id2label[index] if checkpoint.config.num_labels > 1 else ("no", "yes")[index]
