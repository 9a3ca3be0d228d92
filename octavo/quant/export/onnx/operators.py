"""Replacements of qlevel 2's operators, which trace to standard ONNX nodes on [batch, sequence, width] tensors.

Quantized values are UINT8: Octavo's INT8 values and zero points plus 128. ONNX Runtime multiplies INT8 weights with an
instruction that saturates on x86 CPUs without VNNI, whereas its UINT8 kernels are exact on every CPU.

Graph nodes pass arguments by keyword, so the parameter names are those of the operators' schemas.
"""

from typing import Any

import torch
from torch import Tensor

from octavo.ops.formats import INT8
from octavo.ops.reference.attention import attend_heads

OPSET_VERSION = 18
UINT8_OFFSET = 128
DYNAMIC_SCALE_NDIM = 3  # [batch, sequence, num_groups]; a static scale is [1, num_groups]


def quantize(x: Tensor, scale: Tensor, zero_point: int, dtype: torch.dtype) -> Tensor:
    return _apply_to_activation("QuantizeLinear", x, scale, zero_point, torch.uint8)


def dequantize(codes: Tensor, scale: Tensor | None, zero_point: int, dtype: torch.dtype) -> Tensor:
    scale = torch.ones(1, 1) if scale is None else scale
    if codes.is_floating_point():  # V's per-channel scale, which follows its per-token dequantization
        return codes * scale
    return _apply_to_activation("DequantizeLinear", codes, scale, zero_point, dtype)


def compute_dynamic_scale(x: Tensor, groups: int, dtype: torch.dtype) -> Tensor:
    return INT8.compute_scale(x.unflatten(-1, (groups, -1)).abs().amax(-1))


def apply_quantized_linear(x: Tensor, qweight: Tensor, weight_scale: Tensor, bias: Tensor | None) -> Tensor:
    """Multiply `x` by the uint8 [..., in_features, out_features] `qweight`, whose `weight_scale` is [out_features]."""
    output = x @ _create_qdq_node("DequantizeLinear", qweight, weight_scale, 0, torch.float32, axis=qweight.ndim - 1)
    return output if bias is None else output + bias


def attend(
    query: Tensor, key: Tensor, value: Tensor, spans: Tensor, head_size: int, causal: bool, probabilities: str = "float"
) -> Tensor:
    """Replace `ops.attention`. `spans` is the bool [batch, 1, 1, sequence] mask of the keys that are not padding."""
    query = query.unflatten(2, (-1, head_size)).transpose(1, 2)
    key = key.unflatten(2, (-1, head_size)).transpose(1, 2)
    value = value.unflatten(2, (-1, head_size)).transpose(1, 2)
    if probabilities == "float":  # the exporter does not translate the SDPA call of `attend_heads`
        scores = query @ key.mT * head_size**-0.5
        output = scores.masked_fill(~spans, torch.finfo(scores.dtype).min).softmax(-1) @ value
    else:
        output = attend_heads(query, key, value, causal=False, probabilities=probabilities, mask=spans)
    return output.transpose(1, 2).flatten(2)


def _apply_to_activation(op_type: str, x: Tensor, scale: Tensor, zero_point: int, dtype: torch.dtype) -> Tensor:
    """Express Octavo's scale layouts as ONNX's, which has one scale per tensor or per index of one axis."""
    group_width = x.shape[-1] // scale.shape[-1]
    if scale.ndim == DYNAMIC_SCALE_NDIM:
        groups = x.reshape(-1, group_width)
        return _create_qdq_node(op_type, groups, scale.flatten(), zero_point, dtype, axis=0).view(x.shape)
    if scale.numel() == 1:
        return _create_qdq_node(op_type, x, scale.reshape(()), zero_point, dtype)
    channel_scales = scale.T.expand(-1, group_width).reshape(-1)
    return _create_qdq_node(op_type, x, channel_scales, zero_point, dtype, axis=2)


def _create_qdq_node(
    op_type: str, x: Tensor, scale: Tensor, zero_point: int, dtype: torch.dtype, axis: int | None = None
) -> Tensor:
    zero_points = torch.full(scale.shape, zero_point + UINT8_OFFSET, dtype=torch.uint8)
    attributes: dict[str, Any] | None = None if axis is None else {"axis": axis}
    return torch.onnx.ops.symbolic(
        op_type, (x, scale, zero_points), attributes, dtype=dtype, shape=x.shape, version=OPSET_VERSION
    )
