"""Qlevels 3 and 4, whose operators compute on quantized operands."""

from typing import Any

import torch

from octavo import ops
from octavo.ops.element_types import INT4_OFFSET
from octavo.quant.graph.specs import AttentionSpec, LinearSpec
from octavo.quant.lowering.level import (
    AttentionInputs,
    QuantizedValue,
    QuantizingLevel,
    Value,
    attend_to_cache,
    expand_to_query_channels,
    get_zero_point,
    select_present,
)


class UnfusedLevel(QuantizingLevel):
    """Qlevel 3: 8-bit GEMMs and attention, with each quantization and rescaling as a separate operator."""

    def prepare_input(self, name: str, x: Value) -> QuantizedValue:
        scheme = self.qparams.linears[name]
        if scheme.weight_only:
            return QuantizedValue(self.transform_input(name, x).to(self.dtype), scale=None)
        quantized = self.quantize_input(name, x)
        # A static scale is folded into the column scale.
        return quantized if scheme.scale == "token" else quantized._replace(scale=None)

    def apply_linear(self, spec: LinearSpec, prepared: QuantizedValue) -> Value:
        if self.qparams.linears[spec.name].format == "int4":
            return self._apply_int4_gemm(spec, prepared.data)
        # Group scales vary along the reduction dimension, so they cannot be applied after the GEMM.
        if self.qparams.linears[spec.name].number_format.group_size:
            return self._apply_scaled_gemm(spec, prepared)
        accumulator = ops.matmul(prepared.data, self._make_weight(spec))
        column_scale, bias = self._make_column_scale_and_bias(spec)
        return ops.rescale(accumulator, prepared.scale, column_scale, bias, self.dtype)

    def apply_attention(self, spec: AttentionSpec, inputs: AttentionInputs) -> Value:
        quantized, query_scale = self.quantize_attention_inputs(spec, inputs)
        return self.attend(spec, quantized, **self._make_attention_options(spec, query_scale))

    def get_cache_dtype(self, name: str) -> torch.dtype:
        return self.qparams.attentions[name].number_format.storage_dtype

    def has_scale_cache(self, name: str) -> bool:
        return self.qparams.attentions[name].has_token_scales

    def _apply_int4_gemm(self, spec: LinearSpec, x: Value) -> Value:
        layer = self.qparams.get_linear(spec.name)
        weight_bytes = self.backend.get_parameter(spec.weight_name).view(torch.uint8)
        zero_points = None
        if layer.weight_zero_point is not None:
            zero_points = (layer.weight_zero_point + INT4_OFFSET).to(torch.uint8)
        bias = None if spec.bias_name is None else self.backend.get_parameter(spec.bias_name)
        return ops.linear_w4a16(
            x=x,
            weight=self.backend.make_constant(spec.weight_name, weight_bytes),
            scales=self.backend.make_constant(f"{spec.name}.scales", layer.weight_scale),
            zero_points=self.backend.make_constant(f"{spec.name}.zero_points", zero_points),
            group_size=layer.scheme.number_format.group_size,
            bias=self.backend.make_constant(f"{spec.name}.bias", bias),
        )

    def _apply_scaled_gemm(self, spec: LinearSpec, prepared: QuantizedValue) -> Value:
        qweight = self._make_weight(spec)
        column_scale, bias = self._make_column_scale_and_bias(spec)
        return ops.linear(
            codes=prepared.data,
            row_scale=prepared.scale,
            weight=qweight,
            column_scale=column_scale,
            bias=bias,
            dtype=self.dtype,
        )

    def _make_weight(self, spec: LinearSpec) -> Value:
        return self.backend.make_constant(spec.weight_name, self.backend.get_parameter(spec.weight_name))

    def _make_column_scale_and_bias(self, spec: LinearSpec) -> tuple[Value, Value]:
        """Return each output channel's scale and bias, with a static input scale and zero point folded in."""
        layer = self.qparams.get_linear(spec.name)
        number_format = layer.scheme.number_format
        scale = layer.weight_scale if layer.input_scale is None else layer.weight_scale * layer.input_scale
        bias = None if spec.bias_name is None else self.backend.get_parameter(spec.bias_name)
        zero_point = get_zero_point(layer.input_zero_point)
        if zero_point:
            correction = -zero_point * self.backend.get_parameter(spec.weight_name).sum(1) * scale[:, 0]
            bias = correction if bias is None else bias + correction
        if number_format.group_size:
            column_scale = scale.repeat_interleave(number_format.group_rows, 0)[: spec.out_features]
        else:
            column_scale = scale[:, 0]
        return (
            self.backend.make_constant(f"{spec.name}.column_scale", column_scale),
            self.backend.make_constant(f"{spec.name}.bias", bias),
        )

    def _make_attention_options(self, spec: AttentionSpec, query_scale: Value) -> dict[str, Any]:
        """Return the arguments with which an attention operator dequantizes its scores and its output."""
        output_scale = expand_to_query_channels(spec, self.qparams.get_attention(spec.name).v_scale)
        value_scale = self.backend.make_constant(f"{spec.name}.output_scale", output_scale)
        return {"query_scale": query_scale, "value_scale": value_scale, "dtype": self.dtype}


class FusedLevel(UnfusedLevel):
    """Qlevel 4: only operators that have kernels. `fusion.fuse` then merges their neighbors into them."""

    def prepare_input(self, name: str, x: Value) -> QuantizedValue:
        layer = self.qparams.get_linear(name)
        scheme = layer.scheme
        divisor = layer.input_smoothing
        if scheme.weight_only and divisor is None and not scheme.hadamard:
            return QuantizedValue(x, scale=None)
        if layer.input_scale is not None:
            in_features = self.backend.get_parameter(f"{name}.weight").shape[1]
            static_scale = layer.input_scale[0].expand(in_features)
            divisor = static_scale if divisor is None else divisor * static_scale
        is_dynamic = scheme.scale == "token" and not scheme.weight_only
        result = ops.quantize_rows(
            x=x,
            multiplier=self.backend.make_constant(f"{name}.input_multiplier", None if divisor is None else 1 / divisor),
            hadamard=scheme.hadamard,
            dynamic=is_dynamic,
            zero_point=get_zero_point(layer.input_zero_point),
            dtype=self.dtype if scheme.weight_only else scheme.number_format.storage_dtype,
            block=0 if scheme.weight_only else scheme.number_format.group_size,
        )
        return QuantizedValue(result[0], result[1] if is_dynamic else None)

    def apply_linear(self, spec: LinearSpec, prepared: QuantizedValue) -> Value:
        if self.qparams.linears[spec.name].format == "int4":
            return self._apply_int4_gemm(spec, prepared.data)
        return self._apply_scaled_gemm(spec, prepared)

    def apply_attention(self, spec: AttentionSpec, inputs: AttentionInputs) -> Value:
        if inputs.cache is not None and inputs.rope is not None:
            return self._apply_rope_store_attention(spec, inputs)
        scheme = self.qparams.attentions[spec.name]
        if scheme.query == "static" and not scheme.has_token_scales:
            return self._apply_static_attention(spec, inputs)
        return super().apply_attention(spec, inputs)

    def _apply_rope_store_attention(self, spec: AttentionSpec, inputs: AttentionInputs) -> Value:
        """Apply any Q/K norm and RoPE, quantize Q, K and V and write the cache in one operator, then attend."""
        assert inputs.cache is not None and inputs.rope is not None and spec.rope is not None
        layer = self.qparams.get_attention(spec.name)
        is_dynamic = layer.q_scale is None
        query_multiplier, key_multiplier, value_multiplier = self._make_qkv_multipliers(spec)
        static_query_scale = self.backend.make_constant(f"{spec.name}.q_scale", layer.q_scale)
        result = ops.rope_store(
            query=inputs.rope.query,
            key=inputs.rope.key,
            value=inputs.value,
            angles=inputs.rope.angles,
            interleaved=spec.rope.interleaved,
            layer=inputs.cache.kv_cache,
            slots=inputs.cache.cache.slots,
            query_multiplier=query_multiplier,
            key_multiplier=key_multiplier,
            value_multiplier=value_multiplier,
            dynamic=is_dynamic,
            hadamard=layer.scheme.get_hadamard_size(spec.head_size),
            **select_present(
                scale_cache=inputs.cache.scale_cache,
                query_norm_weight=inputs.rope.query_norm_weight,
                key_norm_weight=inputs.rope.key_norm_weight,
                eps=inputs.rope.eps or None,
            ),
        )
        options = self._make_attention_options(spec, result[1] if is_dynamic else static_query_scale)
        return attend_to_cache(spec, result[0], inputs.spans, inputs.cache, **options)

    def _apply_static_attention(self, spec: AttentionSpec, inputs: AttentionInputs) -> Value:
        """Quantize Q, K and V with `quantize_rows`, which fusion can move into their projections, then attend."""
        layer = self.qparams.get_attention(spec.name)
        hadamard = layer.scheme.get_hadamard_size(spec.head_size)
        storage_dtype = layer.scheme.number_format.storage_dtype
        query_multiplier, key_multiplier, value_multiplier = self._make_qkv_multipliers(spec)
        query_scale = self.backend.make_constant(f"{spec.name}.q_scale", layer.q_scale)

        def quantize_operand(x: Value, multiplier: Value, hadamard: int) -> Value:
            return ops.quantize_rows(x, multiplier, hadamard, dynamic=False, zero_point=0, dtype=storage_dtype)[0]

        quantized = inputs._replace(
            query=quantize_operand(inputs.query, query_multiplier, hadamard),
            key=quantize_operand(inputs.key, key_multiplier, hadamard),
            value=quantize_operand(inputs.value, value_multiplier, hadamard=0),
        )
        return self.attend(spec, quantized, **self._make_attention_options(spec, query_scale))

    def _make_qkv_multipliers(self, spec: AttentionSpec) -> tuple[Value, Value, Value]:
        """Return the per-channel factors of Q, K and V, which combine smoothing and the static scales."""
        layer = self.qparams.get_attention(spec.name)
        query_multiplier = expand_to_query_channels(spec, layer.key_divisor)
        if layer.q_scale is not None:
            query_multiplier = query_multiplier / layer.q_scale[0].repeat_interleave(spec.head_size)
        return (
            self.backend.make_constant(f"{spec.name}.q_multiplier", query_multiplier),
            self.backend.make_constant(f"{spec.name}.k_multiplier", 1 / layer.key_divisor),
            self.backend.make_constant(f"{spec.name}.v_multiplier", 1 / layer.v_scale[0]),
        )
