"""Mixed precision: choosing the layers to keep in float, to meet a KL budget or a size budget."""

import bisect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from octavo.errors import InputError
from octavo.quant.graph.folding import get_parameter_names, plan_residual_rotation
from octavo.quant.graph.traced_model import TracedModel
from octavo.quant.qparams import LayerQParams, QParams
from octavo.quant.simulation.sensitivity import LayerSensitivity


class Candidate(NamedTuple):
    """Operators that can only stay in float together."""

    names: tuple[str, ...]
    added_bytes: int  # the change of the artifact's size if they stay in float; it can be negative


def list_linear_candidates(
    traced: TracedModel,
    float_weights: Mapping[str, Tensor],
    quantized_weights: Mapping[str, Tensor],
    qparams: QParams,
    tied_weight_names: Collection[str],
) -> list[Candidate]:
    """Return a candidate for each group of quantized linear layers in the blocks, and one for a quantized head.

    Args:
        tied_weight_names: float weights that alias another, which an artifact stores only if calibration changes them.
    """
    rotated_names = plan_residual_rotation(traced, float_weights).keys() if qparams.rotation else set()
    candidates = []
    head_candidates = []
    for group in traced.group_linears(qparams.linears):
        added_bytes = 0
        for linear in group.linears:
            added_bytes -= quantized_weights[linear.weight_name].nbytes
            added_bytes -= _count_qparam_bytes(qparams.get_linear(linear.name))
            if linear.weight_name not in tied_weight_names or linear.weight_name in rotated_names:
                added_bytes += float_weights[linear.weight_name].nbytes
        if group.scheme.fold and group.foldable_producer is not None:
            # A vector that absorbs smoothing is stored in float32, and otherwise in the checkpoint's dtype.
            for name in get_parameter_names(group.foldable_producer):
                if float_weights[name].ndim == 1 and name not in rotated_names:
                    added_bytes += float_weights[name].nbytes - quantized_weights[name].nbytes
        candidate = Candidate(tuple(group.names), added_bytes)
        if group.linears[0].block_index is None:
            head_candidates.append(candidate)
        else:
            candidates.append(candidate)
    if head_candidates:
        # A recipe has one `head` scheme, which a sequence classifier shares with its pooler.
        head_added_bytes = sum(candidate.added_bytes for candidate in head_candidates)
        candidates.append(Candidate(get_candidate_names(head_candidates), head_added_bytes))
    return candidates


def create_attention_candidate(qparams: QParams) -> Candidate:
    """Return the candidate of all quantized attentions, which share one KV cache format."""
    qparam_bytes = sum(_count_qparam_bytes(qparams.get_attention(name)) for name in qparams.attentions)
    return Candidate(tuple(qparams.attentions), added_bytes=-qparam_bytes)


def rank_candidates(candidates: Sequence[Candidate], sensitivities: Mapping[str, LayerSensitivity]) -> list[Candidate]:
    """Sort by decreasing estimated KL per added byte. Candidates that add no bytes come first."""

    def get_sort_key(candidate: Candidate) -> tuple[bool, float]:
        kl = sum(sensitivities[name].kl for name in candidate.names)
        return candidate.added_bytes > 0, -kl / max(candidate.added_bytes, 1)

    return sorted(candidates, key=get_sort_key)


def select_for_kl_budget(
    ranked: Sequence[Candidate], max_kl: float, compute_kl: Callable[[tuple[str, ...]], float]
) -> list[Candidate]:
    """Bisect for the shortest prefix of `ranked` that meets `max_kl`. `compute_kl` takes the names kept in float."""

    def meets_budget(count: int) -> bool:
        return compute_kl(get_candidate_names(ranked[:count])) <= max_kl

    count = bisect.bisect_left(range(len(ranked)), True, key=meets_budget)
    if not meets_budget(count):
        min_kl = compute_kl(get_candidate_names(ranked))
        raise InputError(f"kl={max_kl:g} cannot be met: with every layer in float, the KL divergence is {min_kl:.3g}")
    return list(ranked[:count])


def select_for_size_budget(ranked: Sequence[Candidate], free_bytes: float) -> list[Candidate]:
    """Greedily take each candidate that fits. `free_bytes` may be negative if the first candidates save bytes."""
    selected = []
    for candidate in ranked:
        if candidate.added_bytes <= max(free_bytes, 0):
            selected.append(candidate)
            free_bytes -= candidate.added_bytes
    return selected


def get_candidate_names(candidates: Sequence[Candidate]) -> tuple[str, ...]:
    return tuple(name for candidate in candidates for name in candidate.names)


def build_mixed_recipe(
    recipe: Mapping[str, Any], traced: TracedModel, qparams: QParams, float_names: Sequence[str]
) -> dict[str, Any]:
    """Return the stored `recipe` of `qparams`, changed to keep the operators `float_names` in float."""
    mixed = dict(recipe)
    layers = dict(recipe["layers"])
    for name in float_names:
        if name in traced.attentions:
            continue
        if traced.linears[name].block_index is None:
            mixed.pop("head", None)  # the head may have several layers
        else:
            layers.pop(name, None)  # the last matching key applies, so the override must come last
            layers[name] = {"format": "float"}
    mixed["layers"] = layers
    # `qparams` has the format that was measured, which `kv_format` may have changed since calibration.
    kv_formats = [scheme.format for name, scheme in qparams.attentions.items() if name not in float_names]
    mixed["attention"] = {**recipe["attention"], "format": kv_formats[0]} if kv_formats else {"format": "float"}
    return mixed


def _count_qparam_bytes(layer: LayerQParams) -> int:
    return sum(tensor.nbytes for tensor in layer.get_tensors().values())
