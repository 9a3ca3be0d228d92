"""Transforms of the float weights that preserve the logits and add no operator to the graph."""

import functools
import operator
from collections.abc import Callable, Mapping, MutableMapping

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from octavo import ops
from octavo.errors import InputError
from octavo.quant.graph.analysis import find_calls, get_argument, get_binary_operands, get_module_name
from octavo.quant.graph.specs import AttentionSpec, LinearGroup
from octavo.quant.graph.traced_model import TracedModel
from octavo.quant.qparams import QParams

WeightTransform = Callable[[Tensor], Tensor]


def fold_float_weights(traced: TracedModel, weights: Mapping[str, Tensor], qparams: QParams) -> dict[str, Tensor]:
    """Apply the residual rotation and the folded smoothing of `qparams`, as calibration did before quantizing."""
    transforms = plan_residual_rotation(traced, weights) if qparams.rotation else {}
    folded = {name: transforms[name](weight) if name in transforms else weight for name, weight in weights.items()}
    for group in traced.group_linears(qparams.linears):
        smoothing = qparams.get_linear(group.name).folded_smoothing
        if smoothing is not None:
            fold_smoothing(group, smoothing, folded)
    return folded


def plan_residual_rotation(traced: TracedModel, weights: Mapping[str, Tensor]) -> dict[str, WeightTransform]:
    """Return the transform of each weight that rotates the residual stream, which spreads its outlier channels.

    RMSNorm commutes with a rotation once the norm's weight is folded into the linear layers that consume it.
    """

    def fold_norm_and_rotate(norm_weight_name: str, weight: Tensor) -> Tensor:
        return _apply_hartley_transform(weight * weights[norm_weight_name].to(weight.device).float(), dim=1)

    residual_stream = _find_residual_stream(traced.graph)
    transforms: dict[str, WeightTransform] = {}
    for norm in find_calls(traced.graph, ops.norm):
        if get_argument(norm, "x") not in residual_stream:
            continue
        _require_rotation_invariant(norm)
        norm_weight_name = get_argument(norm, "weight").target
        transforms[norm_weight_name] = torch.ones_like
        for consumer in norm.users:
            weight_name = get_argument(consumer, "weight").target
            transforms[weight_name] = functools.partial(fold_norm_and_rotate, norm_weight_name)
    for embedding in find_calls(traced.graph, F.embedding):
        transforms[f"{get_module_name(embedding)}.weight"] = functools.partial(_apply_hartley_transform, dim=1)
    for linear in traced.linears.values():
        if linear.residual in residual_stream:
            for name in get_parameter_names(linear.node):
                transforms[name] = functools.partial(_apply_hartley_transform, dim=0)
    return transforms


def share_amax_across_query_heads(group: LinearGroup, channel_amax: Tensor) -> Tensor:
    """Equalize `channel_amax` ([in_features]) over the query heads of each KV head, if the group reads an attention.

    Smoothing that is folded into the V projection has one value for each V channel.
    """
    if group.source_attention is None:
        return channel_amax
    grouped = _view_by_kv_head(group.source_attention, channel_amax)
    return grouped.amax(1, keepdim=True).expand_as(grouped).flatten()


def fold_smoothing(group: LinearGroup, smoothing: Tensor, weights: MutableMapping[str, Tensor]) -> None:
    """Multiply the group's input channels by `smoothing` ([in_features]), and divide its producer's outputs by it.

    Replaces entries of `weights`; the tensors themselves are not modified.
    """
    if group.foldable_producer is None:
        raise InputError(f"the smoothing of {group.name} cannot be folded: no norm or linear layer can absorb it")
    for linear in group.linears:
        weight = weights[linear.weight_name]
        weights[linear.weight_name] = weight * smoothing.to(weight.device)
    divisor = smoothing
    if group.source_attention is not None:
        divisor = _view_by_kv_head(group.source_attention, smoothing)[:, 0].flatten()
    for name in get_parameter_names(group.foldable_producer):
        parameter = weights[name]
        row_divisor = divisor if parameter.ndim == 1 else divisor[:, None]
        weights[name] = parameter / row_divisor.to(parameter.device)


def _find_residual_stream(graph: fx.Graph) -> set[fx.Node]:
    """Return the embeddings, and every sum or row selection that continues from them."""
    stream: set[fx.Node] = set()
    for node in graph.nodes:
        summands = get_binary_operands(node, operator.add) or ()
        selects_stream_rows = node.target == "index_select" and node.args[0] in stream
        if node.target is F.embedding or selects_stream_rows or stream.intersection(summands):
            stream.add(node)
    return stream


def _require_rotation_invariant(norm: fx.Node) -> None:
    name = get_module_name(norm)
    if get_argument(norm, "centered"):
        raise InputError(f"`rotation` needs RMSNorm, and {name} is a LayerNorm")
    if any(user.target is not F.linear for user in norm.users):
        raise InputError(f"`rotation` needs a pre-norm model, and {name} has a consumer that is not a linear layer")


def _apply_hartley_transform(x: Tensor, dim: int) -> Tensor:
    """Apply the orthogonal discrete Hartley transform, which mixes channels like a Hadamard matrix at any width."""
    spectrum = torch.fft.fft(x.float(), dim=dim, norm="ortho")
    return (spectrum.real - spectrum.imag).contiguous()


def _view_by_kv_head(attention: AttentionSpec, channels: Tensor) -> Tensor:
    """View `[query_width]` as `[num_kv_heads, query heads per KV head, head_size]`."""
    return channels.view(attention.num_kv_heads, -1, attention.head_size)


def get_parameter_names(node: fx.Node) -> list[str]:
    """Return the names of the weight and, if there is one, the bias of a norm or linear layer."""
    parameters = [get_argument(node, "weight"), get_argument(node, "bias")]
    return [parameter.target for parameter in parameters if parameter is not None]
