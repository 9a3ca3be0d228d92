"""Resolving a recipe to the scheme of each layer of a model."""

import dataclasses
import math
from typing import Any

from octavo.errors import InputError
from octavo.quant.graph.specs import AttentionSpec, LinearGroup
from octavo.quant.graph.traced_model import TracedModel
from octavo.quant.qparams import QParams
from octavo.quant.recipe import AttentionScheme, LinearScheme, Recipe

MIN_HADAMARD_SIZE = 16


def assign_schemes(traced: TracedModel, recipe: Recipe) -> QParams:
    """Return qparams that have the scheme of every quantized layer, and no tensors yet."""
    if recipe.gelu != "model" and not traced.has_gelu:
        raise InputError(f"the recipe sets `gelu: {recipe.gelu}`, but the model has no GELU")
    qparams = QParams(rotation=recipe.rotation, gelu=recipe.gelu)
    for group in traced.group_linears(_resolve_linear_schemes(traced, recipe)):
        qparams.linears.update(dict.fromkeys(group.names, _adapt_linear_scheme(group)))
    if recipe.attention.format != "float":
        for name, attention in traced.attentions.items():
            qparams.attentions[name] = _adapt_attention_scheme(attention, recipe.attention)
    return qparams


def needs_data(schemes: QParams) -> bool:
    """Return whether calibrating `schemes` observes any activation."""
    return bool(schemes.attentions) or any(scheme.needs_data for scheme in schemes.linears.values())


def _resolve_linear_schemes(traced: TracedModel, recipe: Recipe) -> dict[str, LinearScheme]:
    """Return the recipe's scheme for each linear layer that it quantizes. A layer outside the blocks is the head."""
    block_indices = {name: spec.block_index for name, spec in traced.linears.items() if spec.block_index is not None}
    schemes = dict.fromkeys(traced.linears, recipe.head) | recipe.resolve_layer_schemes(block_indices)
    return {name: scheme for name, scheme in schemes.items() if scheme.format != "float"}


def _adapt_linear_scheme(group: LinearGroup) -> LinearScheme:
    """Fit the Hadamard size to the group's width, and disable smoothing that must be folded but cannot be."""
    scheme = group.scheme
    in_features = group.linears[0].in_features
    pack_factor = scheme.number_format.element.pack_factor
    if in_features % pack_factor != 0:
        raise InputError(
            f"{scheme.format} needs in_features to be a multiple of {pack_factor}, but {group.name} has {in_features}"
        )
    changes: dict[str, Any] = {}
    if scheme.hadamard:
        hadamard_size = math.gcd(scheme.hadamard, in_features)
        changes.update(hadamard=hadamard_size if hadamard_size >= MIN_HADAMARD_SIZE else 0)
    if scheme.fold and (not scheme.smoothing or group.foldable_producer is None):
        changes.update(smoothing=0.0, fold=False)
    return dataclasses.replace(scheme, **changes)


def _adapt_attention_scheme(attention: AttentionSpec, scheme: AttentionScheme) -> AttentionScheme:
    """Replace `rotated` by `balanced` if no Hadamard size divides the head size."""
    if scheme.scale == "rotated" and attention.head_size % MIN_HADAMARD_SIZE != 0:
        return dataclasses.replace(scheme, scale="balanced")
    return scheme
