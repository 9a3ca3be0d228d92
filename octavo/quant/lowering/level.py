"""The interface of a qlevel, and the computations that several qlevels share.

A level's methods are written as the computation itself. On FX proxies they add nodes to a graph, and on tensors they
run eagerly; the `Backend` supplies constants in the matching form. Node names are keys of `dump` files and follow from
the order of operator calls, so that order is part of the released format.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from octavo import ops
from octavo.quant.graph.specs import AttentionSpec, LinearSpec
from octavo.quant.qparams import QParams, expand_to_query_heads

Value = Any  # a `Tensor`, or an `fx.Proxy` of one


class Backend(Protocol):
    """Implemented by `GraphRewriter` for proxies, and by `EagerBackend` for tensors."""

    def get_parameter(self, name: str) -> Tensor:
        """Return the model's weight or bias `name`."""

    def make_constant(self, name: str, tensor: Tensor | None) -> Value:
        """Return `tensor` as an operand, which a graph stores as `name`. None stays None."""


class CacheInputs(NamedTuple):
    """A decoder's `Cache`, and the tensors in it that belong to one attention."""

    cache: Any
    kv_cache: Value
    scale_cache: Value = None  # only with per-token scales


class RopeInputs(NamedTuple):
    """The operands of the rotary embedding that produces an attention's query and key."""

    query: Value
    key: Value
    angles: Value
    # With a Q/K norm, `query` and `key` are the norms' inputs.
    query_norm_weight: Value = None
    key_norm_weight: Value = None
    eps: float = 0.0


class AttentionInputs(NamedTuple):
    query: Value  # [num_tokens, query_width]
    key: Value  # [num_tokens, kv_width], like `value`
    value: Value
    spans: Value
    cache: CacheInputs | None = None  # None for an encoder, and in eager mode
    rope: RopeInputs | None = None  # only for fusing the rotary embedding with the cache write
    key_token_scale: Value = None  # [num_tokens, num_kv_heads], like the next, if K and V are quantized dynamically
    value_token_scale: Value = None


class QuantizedValue(NamedTuple):
    data: Value
    scale: Value  # None if the consumer needs none


class Level(ABC):
    """What one qlevel substitutes for a group of linear layers and for an attention. `name` is a module name."""

    def __init__(self, backend: Backend, qparams: QParams, dtype: torch.dtype) -> None:
        self.backend = backend
        self.qparams = qparams
        self.dtype = dtype

    @abstractmethod
    def prepare_input(self, name: str, x: Value) -> Any:
        """Transform and quantize the input `x` that a group of layers shares. `name` is any layer of the group."""

    @abstractmethod
    def apply_linear(self, spec: LinearSpec, prepared: Any) -> Value:
        """Return the layer's output, given the result of `prepare_input`."""

    def apply_attention(self, spec: AttentionSpec, inputs: AttentionInputs) -> Value:
        """Return the attention's output, given its float operands."""
        return self.attend(spec, inputs)

    def get_cache_dtype(self, name: str) -> torch.dtype:
        return self.dtype

    def has_scale_cache(self, name: str) -> bool:
        return False

    def attend(self, spec: AttentionSpec, inputs: AttentionInputs, **options: Any) -> Value:
        """Run the attention operator on `inputs` as they are. With a cache, first store K and V in it."""
        if inputs.cache is None:
            options |= select_present(
                window=spec.window or None,
                key_token_scale=inputs.key_token_scale,
                value_token_scale=inputs.value_token_scale,
            )
            return ops.attention(
                query=inputs.query,
                key=inputs.key,
                value=inputs.value,
                spans=inputs.spans,
                head_size=spec.head_size,
                causal=spec.is_causal,
                **options,
            )
        slots = inputs.cache.cache.slots
        ops.store(inputs.key, inputs.value, inputs.cache.kv_cache, slots)
        if inputs.cache.scale_cache is not None:
            ops.store(inputs.key_token_scale, inputs.value_token_scale, inputs.cache.scale_cache, slots)
        return attend_to_cache(spec, inputs.query, inputs.spans, inputs.cache, **options)

    def transform_input(self, name: str, x: Value) -> Value:
        """Apply the layer's online smoothing and rotation. Returns float32, or `x` itself if it has neither."""
        layer = self.qparams.get_linear(name)
        if layer.input_smoothing is None and not layer.scheme.hadamard:
            return x
        multiplier = None if layer.input_smoothing is None else 1 / layer.input_smoothing
        return ops.transform(
            x, self.backend.make_constant(f"{name}.input_multiplier", multiplier), layer.scheme.hadamard
        )

    def make_float_bias(self, spec: LinearSpec) -> Value:
        """Return the layer's bias as an operand of `F.linear`, or None."""
        if spec.bias_name is None:
            return None
        return self.backend.make_constant(spec.bias_name, self.backend.get_parameter(spec.bias_name).to(self.dtype))


class QuantizingLevel(Level):
    """The quantization of activations by separate operators, which qlevels 2 to 4 share."""

    def quantize(self, x: Value, scale: Value, zero_point: int, dtype: torch.dtype) -> Value:
        return ops.quantize(x, scale, zero_point, dtype)

    def quantize_blocks(self, x: Value, global_scale: Value, format_name: str) -> tuple[Value, Value]:
        """Return `x` quantized with a dynamic scale for each group of columns, and those scales."""
        result = ops.quantize_blocks(x, global_scale, format_name)
        return result[0], result[1]

    def quantize_static(self, name: str, operand: str, x: Value, scale: Tensor, zero_point: Tensor | None) -> Value:
        """Quantize the `operand` (input, q, k or v) of the operator `name` with calibrated qparams."""
        scheme = self.qparams.linears.get(name) or self.qparams.attentions[name]
        scale_value = self.backend.make_constant(f"{name}.{operand}_scale", scale)
        return self.quantize(x, scale_value, get_zero_point(zero_point), scheme.number_format.storage_dtype)

    def quantize_input(self, name: str, x: Value) -> QuantizedValue:
        """Transform and quantize the input of the linear layer `name`."""
        layer = self.qparams.get_linear(name)
        number_format = layer.scheme.number_format
        x = self.transform_input(name, x)
        if number_format.group_size:
            global_scale = self.backend.make_constant(f"{name}.input_global_scale", layer.input_global_scale)
            x_q, scales = self.quantize_blocks(x, global_scale, number_format.name)
            return QuantizedValue(x_q, scales)
        if layer.input_scale is not None:
            x_q = self.quantize_static(name, "input", x, layer.input_scale, layer.input_zero_point)
            return QuantizedValue(x_q, self.backend.make_constant(f"{name}.input_scale", layer.input_scale))
        return self._quantize_dynamic(x, num_groups=1, dtype=number_format.storage_dtype)

    def quantize_attention_inputs(self, spec: AttentionSpec, inputs: AttentionInputs) -> tuple[AttentionInputs, Value]:
        """Return `inputs` with Q, K and V quantized, and the query's scale, which includes K's."""
        name = spec.name
        layer = self.qparams.get_attention(name)
        hadamard = layer.scheme.get_hadamard_size(spec.head_size)
        query_multiplier = expand_to_query_channels(spec, layer.key_divisor)
        query = ops.transform(
            inputs.query, self.backend.make_constant(f"{name}.q_multiplier", query_multiplier), hadamard
        )
        if layer.scheme.has_token_scales:
            quantized = self._quantize_kv_per_token(spec, inputs)
        else:
            quantized = self._quantize_kv_static(spec, inputs)
        if layer.q_scale is not None:
            query_q = self.quantize_static(name, "q", query, layer.q_scale, layer.q_zero_point)
            query_scale = self.backend.make_constant(f"{name}.q_scale", layer.q_scale)
        else:
            storage_dtype = layer.scheme.number_format.storage_dtype
            query_q, query_scale = self._quantize_dynamic(query, spec.num_heads, storage_dtype)
        return quantized._replace(query=query_q), query_scale

    def _quantize_dynamic(self, x: Value, num_groups: int, dtype: torch.dtype) -> QuantizedValue:
        """Quantize `x` with an absmax scale for each token and each of `num_groups` equal groups of channels."""
        scale = ops.dynamic_scale(x, num_groups, dtype)
        return QuantizedValue(self.quantize(x, scale, 0, dtype), scale)

    def _quantize_kv_static(self, spec: AttentionSpec, inputs: AttentionInputs) -> AttentionInputs:
        name = spec.name
        layer = self.qparams.get_attention(name)
        key = inputs.key
        if layer.k_smoothing is not None:
            key_multiplier = self.backend.make_constant(f"{name}.k_multiplier", 1 / layer.k_smoothing)
            key = ops.transform(key, key_multiplier, layer.scheme.get_hadamard_size(spec.head_size))
        return inputs._replace(
            key=self.quantize_static(name, "k", key, layer.k_scale, layer.k_zero_point),
            value=self.quantize_static(name, "v", inputs.value, layer.v_scale, layer.v_zero_point),
        )

    def _quantize_kv_per_token(self, spec: AttentionSpec, inputs: AttentionInputs) -> AttentionInputs:
        layer = self.qparams.get_attention(spec.name)
        storage_dtype = layer.scheme.number_format.storage_dtype
        key_multiplier = self.backend.make_constant(f"{spec.name}.k_multiplier", 1 / layer.key_divisor)
        key = ops.transform(inputs.key, key_multiplier, layer.scheme.get_hadamard_size(spec.head_size))
        key_q, key_scale = self._quantize_dynamic(key, spec.num_kv_heads, storage_dtype)
        value_multiplier = self.backend.make_constant(f"{spec.name}.v_multiplier", 1 / layer.v_scale[0])
        value = ops.transform(inputs.value, value_multiplier, 0)
        value_q, value_scale = self._quantize_dynamic(value, spec.num_kv_heads, storage_dtype)
        return inputs._replace(key=key_q, value=value_q, key_token_scale=key_scale, value_token_scale=value_scale)


def select_present(**arguments: Any) -> dict[str, Any]:
    """Return the `arguments` that are not None, so that a node lists only the options that it uses."""
    return {name: value for name, value in arguments.items() if value is not None}


def attend_to_cache(
    spec: AttentionSpec, query: Value, spans: Value, cache_inputs: CacheInputs, **options: Any
) -> Value:
    """Run paged attention on a cache that already holds this step's K and V."""
    cache = cache_inputs.cache
    return ops.paged_attention(
        query=query,
        layer=cache_inputs.kv_cache,
        spans=spans,
        decodes=cache.decodes,
        pages=cache.pages,
        lineage=cache.lineage,
        beams=cache.beams,
        **select_present(window=spec.window or None, scale_cache=cache_inputs.scale_cache),
        **options,
    )


def expand_to_query_channels(spec: AttentionSpec, channels: Tensor) -> Tensor:
    """Expand a per-channel vector of K or V to [query_width], the width of the query and of the output."""
    return expand_to_query_heads(channels, spec.query_width, spec.head_size)[0]


def get_zero_point(zero_point: Tensor | None) -> int:
    return 0 if zero_point is None else int(zero_point)
