"""Qlevels 1 and 2, which compute in float, and the table of all four. docs/qlevels.md describes their graphs."""

import torch
import torch.nn.functional as F

from octavo import ops
from octavo.quant.graph.specs import AttentionSpec, LinearSpec
from octavo.quant.lowering.kernel_levels import FusedLevel, UnfusedLevel
from octavo.quant.lowering.level import (
    AttentionInputs,
    Level,
    QuantizingLevel,
    Value,
    get_zero_point,
)


class TransformedLevel(Level):
    """Qlevel 1: float operators with smoothing and rotation applied. Its attention also serves unquantized layers."""

    def prepare_input(self, name: str, x: Value) -> Value:
        return self.transform_input(name, x).to(self.dtype)

    def apply_linear(self, spec: LinearSpec, prepared: Value) -> Value:
        float_weight = self.backend.get_parameter(spec.weight_name)
        weight = self.qparams.get_linear(spec.name).transform_weight(float_weight).to(self.dtype)
        return F.linear(prepared, self.backend.make_constant(spec.weight_name, weight), self.make_float_bias(spec))


class FakeQuantLevel(QuantizingLevel):
    """Qlevel 2: quantize and dequantize (QDQ) operators around float operators."""

    def prepare_input(self, name: str, x: Value) -> Value:
        layer = self.qparams.get_linear(name)
        if layer.scheme.weight_only:
            return self.transform_input(name, x).to(self.dtype)
        x_q, scale = self.quantize_input(name, x)
        group_size = layer.scheme.number_format.group_size
        if group_size:
            global_scale = self.backend.make_constant(f"{name}.input_global_scale", layer.input_global_scale)
            return ops.dequantize_blocks(x_q, scale, global_scale, group_size, self.dtype)
        return ops.dequantize(x_q, scale, get_zero_point(layer.input_zero_point), self.dtype)

    def apply_linear(self, spec: LinearSpec, prepared: Value) -> Value:
        return F.linear(prepared, self.dequantize_weight(spec.name), self.make_float_bias(spec))

    def dequantize_weight(self, name: str) -> Value:
        layer = self.qparams.get_linear(name)
        qweight = self.backend.make_constant(f"{name}.weight", self.backend.get_parameter(f"{name}.weight"))
        scale = self.backend.make_constant(f"{name}.weight_scale", layer.weight_scale)
        group_size = layer.scheme.number_format.group_size
        if group_size:
            global_scale = self.backend.make_constant(f"{name}.weight_global_scale", layer.weight_global_scale)
            zero_points = self.backend.make_constant(f"{name}.weight_zero_point", layer.weight_zero_point)
            return ops.dequantize_blocks(qweight, scale, global_scale, group_size, self.dtype, zero_points)
        return ops.dequantize(qweight, scale, 0, self.dtype)

    def apply_attention(self, spec: AttentionSpec, inputs: AttentionInputs) -> Value:
        layer = self.qparams.get_attention(spec.name)
        quantized, query_scale = self.quantize_attention_inputs(spec, inputs)
        value_scale = self.backend.make_constant(f"{spec.name}.v_scale", layer.v_scale)
        value = quantized.value
        if layer.scheme.has_token_scales:
            value = ops.dequantize(value, quantized.value_token_scale, 0, torch.float32)
        dequantized = inputs._replace(
            query=ops.dequantize(quantized.query, query_scale, get_zero_point(layer.q_zero_point), self.dtype),
            key=ops.dequantize(
                quantized.key, quantized.key_token_scale, get_zero_point(layer.k_zero_point), self.dtype
            ),
            value=ops.dequantize(value, value_scale, get_zero_point(layer.v_zero_point), self.dtype),
        )
        return self.attend(spec, dequantized, probabilities=layer.scheme.probabilities)


LEVELS: dict[int, type[Level]] = {1: TransformedLevel, 2: FakeQuantLevel, 3: UnfusedLevel, 4: FusedLevel}
