"""Reading a compressed-tensors checkpoint as an artifact."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from octavo.errors import InputError
from octavo.quant.artifact.artifact import Artifact
from octavo.quant.export.compressed_tensors.config_parsing import find_linear_scheme, parse_quantization_config
from octavo.quant.export.compressed_tensors.hadamard import extract_hadamard_sizes
from octavo.quant.graph.specs import AttentionSpec, LinearSpec
from octavo.quant.graph.traced_model import TracedModel
from octavo.quant.qparams import INPUT_QPARAMS, AttentionQParams, LinearQParams, QParams, expand_to_query_heads
from octavo.quant.recipe import AttentionScheme, LinearScheme, Recipe

QUANTIZATION_SUFFIXES = ("_scale", "_zero_point")
INT8_PACKING_OFFSET = 128  # `pack-quantized` stores value + 128, four to an int32
INT4_VALUES_PER_INT32 = 8


def read_compressed_tensors(
    config: Any, tensors: Mapping[str, Tensor], traced: TracedModel, model_name: str
) -> Artifact:
    """Convert a checkpoint's `quantization_config` and tensors.

    Each quantization tensor is used or rejected by name. The others become the artifact's weights, which the caller
    checks against the model's parameters. The caller also sets the provenance.
    """
    weights = dict(tensors)
    try:
        qparams = _extract_qparams(config, weights, traced)
        _validate_conversion(weights, qparams, traced)
    except InputError as error:
        raise InputError(f"{model_name}: {error}") from error

    recipe = Recipe(
        linear=next(iter(qparams.linears.values()), LinearScheme(format="float")),
        attention=next(iter(qparams.attentions.values()), AttentionScheme(format="float")),
    )
    return Artifact(weights, qparams, recipe=dataclasses.asdict(recipe), provenance={})


def _extract_qparams(content: Any, weights: dict[str, Tensor], traced: TracedModel) -> QParams:
    """Remove the qparams from `weights`, and leave each quantized weight there in Octavo's layout."""
    config = parse_quantization_config(content)
    hadamard_sizes = extract_hadamard_sizes(content.get("transform_config"), weights, traced)
    qparams = QParams()
    for name, linear in traced.linears.items():
        scheme = find_linear_scheme(config, name)
        if name in hadamard_sizes:
            if scheme is None:
                raise InputError(f"transform_config rotates the input of the float layer {name}: not implemented")
            scheme = scheme.override({"hadamard": hadamard_sizes[name]}, "transform_config")
        if scheme is not None:
            qparams.set_layer(name, _extract_linear_qparams(linear, scheme, weights))
            _unpack_weight(linear, scheme, weights)
    if config.kv_cache_scheme is not None:
        for name, attention in traced.attentions.items():
            qparams.set_layer(name, _extract_attention_qparams(attention, weights))
    return qparams


def _validate_conversion(weights: Mapping[str, Tensor], qparams: QParams, traced: TracedModel) -> None:
    for name in weights:
        module_name, _, suffix = name.rpartition(".")
        is_unknown_linear_tensor = module_name in traced.linears and suffix not in ("weight", "bias")
        if is_unknown_linear_tensor or suffix.endswith(QUANTIZATION_SUFFIXES):
            raise InputError(f"the tensor {name} is not used by any scheme in quantization_config")
    qparams.validate()
    qparams.validate_weights(weights)
    for group in traced.group_linears(qparams.linears):
        if not qparams.have_equal_scalars(group.names, INPUT_QPARAMS):
            raise InputError(f"{' and '.join(group.names)} share one input, but have different input scales")


def _extract_linear_qparams(linear: LinearSpec, scheme: LinearScheme, weights: dict[str, Tensor]) -> LinearQParams:
    name = linear.name
    number_format = scheme.number_format
    scale_shape = number_format.get_scale_shape((linear.out_features, linear.in_features))
    scale = _pop_tensor(weights, f"{name}.weight_scale", scale_shape)
    # Float scales are stored in the model's dtype. An encoded scale in another dtype has an unknown meaning.
    if number_format.scale_dtype == torch.float32 and scale.is_floating_point():
        scale = scale.float()
    if scale.dtype != number_format.scale_dtype:
        raise InputError(f"{name}.weight_scale has dtype {scale.dtype}, expected {number_format.scale_dtype}")

    tensors = {"weight_scale": scale}
    if number_format.has_global_scale:
        tensors["weight_global_scale"] = _pop_tensor(weights, f"{name}.weight_global_scale", (1,)).float()
        if not scheme.weight_only:
            tensors["input_global_scale"] = _pop_tensor(weights, f"{name}.input_global_scale", (1,)).float()
    if scheme.scale == "static":
        tensors["input_scale"] = _pop_tensor(weights, f"{name}.input_scale", (1, 1)).float()
    if scheme.zero_point:
        tensors["input_zero_point"] = _pop_tensor(weights, f"{name}.input_zero_point", (1,))
    if scheme.weight_zero_point:
        tensors["weight_zero_point"] = _pop_weight_zero_point(linear, weights, scale_shape)
    _pop_symmetric_zero_points(weights, [f"{name}.weight_zero_point", f"{name}.input_zero_point"])
    return LinearQParams(scheme=scheme, **tensors)


def _pop_weight_zero_point(linear: LinearSpec, weights: dict[str, Tensor], scale_shape: Sequence[int]) -> Tensor:
    """Remove an INT4 layer's zero points, which are packed along the outputs, and return them as int8."""
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32  # deferred: slow to import

    name = f"{linear.name}.weight_zero_point"
    num_rows, num_groups = scale_shape
    packed = _pop_tensor(weights, name, (math.ceil(num_rows / INT4_VALUES_PER_INT32), num_groups))
    if packed.dtype != torch.int32:
        raise InputError(f"{name} has dtype {packed.dtype}, expected {torch.int32}")
    return unpack_from_int32(packed, num_bits=4, shape=torch.Size(scale_shape), packed_dim=0).contiguous()


def _unpack_weight(linear: LinearSpec, scheme: LinearScheme, weights: dict[str, Tensor]) -> None:
    shape = [linear.out_features, linear.in_features]
    stored_shape = weights.pop(f"{linear.name}.weight_shape", None)
    if stored_shape is not None and stored_shape.tolist() != shape:
        raise InputError(f"{linear.name}.weight_shape is {stored_shape.tolist()}, but the config gives {shape}")

    packed = weights.pop(f"{linear.name}.weight_packed", None)
    if packed is None:
        return
    if linear.weight_name in weights:
        raise InputError(f"both {linear.weight_name} and {linear.name}.weight_packed are stored")
    if packed.dtype == torch.int32 and scheme.format == "int8":
        packed = (packed.view(torch.uint8) ^ INT8_PACKING_OFFSET).view(torch.int8)[..., : linear.in_features]
    weights[linear.weight_name] = packed


def _extract_attention_qparams(attention: AttentionSpec, weights: dict[str, Tensor]) -> AttentionQParams:
    """Expand per-head or per-tensor scales to Octavo's layout, in which K and V have one per channel."""
    name = attention.name
    head_size = attention.head_size
    k_scale = _pop_tensor(weights, f"{name}.k_scale", (1, attention.num_kv_heads)).float()
    v_scale = _pop_tensor(weights, f"{name}.v_scale", (1, attention.num_kv_heads)).float()
    k_scale = k_scale.repeat_interleave(head_size, dim=1)
    v_scale = v_scale.repeat_interleave(head_size, dim=1)

    q_scale = None
    if f"{name}.q_scale" in weights:
        # Octavo multiplies the query by K's scale before quantizing it.
        k_scale_per_query_head = expand_to_query_heads(k_scale, attention.query_width, head_size)[:, ::head_size]
        q_scale = _pop_tensor(weights, f"{name}.q_scale", (1, attention.num_heads)).float() * k_scale_per_query_head
    _pop_symmetric_zero_points(weights, [f"{name}.{operand}_zero_point" for operand in ("q", "k", "v")])
    scheme = AttentionScheme(format="fp8", scale="head", query="token" if q_scale is None else "static")
    return AttentionQParams(scheme=scheme, k_scale=k_scale, v_scale=v_scale, q_scale=q_scale)


def _pop_tensor(weights: dict[str, Tensor], name: str, shape: Sequence[int]) -> Tensor:
    """Remove the tensor `name` and return it in `shape`. A single value is repeated."""
    if name not in weights:
        raise InputError(f"quantization_config requires the tensor {name}, which is missing")
    tensor = weights.pop(name)
    if tensor.numel() == 1:
        return tensor.view([1] * len(shape)).expand(shape).contiguous()
    sizes = [size for size in shape if size != 1]
    if tensor.numel() != math.prod(shape) or list(tensor.squeeze().shape) != sizes:
        raise InputError(f"{name} has shape {list(tensor.shape)}, expected {list(shape)} or a single value")
    return tensor.view(shape)


def _pop_symmetric_zero_points(weights: dict[str, Tensor], names: Sequence[str]) -> None:
    """Remove the all-zero zero points that some writers store for symmetric schemes."""
    for name in names:
        if name in weights and weights.pop(name).float().any():
            raise InputError(f"{name} is not zero, but its scheme is symmetric")
