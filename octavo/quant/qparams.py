"""Quantization parameters: the result of calibration, valid for every qlevel, KV cache layout and device."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from octavo.errors import InputError, require_choice
from octavo.ops.formats import FORMATS
from octavo.ops.groups import expand_groups
from octavo.ops.scale_types import FLOAT32_SCALE, ScaleType
from octavo.quant.recipe import AttentionScheme, GeluVariant, LinearScheme
from octavo.quant.transforms import transform_weight

INPUT_QPARAMS = ("input_scale", "input_global_scale", "input_zero_point")
KV_FORMATS = ("int8", "fp8", "float")


@dataclass(frozen=True)
class _LayerTensors:
    """The optional tensor fields of a layer's qparams. Field names are the suffixes of the stored keys."""

    def get_tensors(self) -> dict[str, Tensor]:
        """Return the tensors that are present, by field name."""
        return {field_name: value for field_name, value in vars(self).items() if isinstance(value, Tensor)}

    def to(self, device: torch.device) -> Self:
        tensors = {field_name: tensor.to(device) for field_name, tensor in self.get_tensors().items()}
        return dataclasses.replace(self, **tensors)


@dataclass(frozen=True)
class LinearQParams(_LayerTensors):
    """The scheme and qparams of one linear layer. A tensor is None if the scheme does not use it."""

    scheme: LinearScheme
    weight_scale: Tensor  # [num_row_groups, num_column_groups], in the format's scale dtype
    weight_global_scale: Tensor | None = None  # [1]
    input_smoothing: Tensor | None = None  # [in_features]; divides the input at run time
    folded_smoothing: Tensor | None = None  # [in_features]; already folded into the input's producer
    input_scale: Tensor | None = None  # [1, 1]
    input_global_scale: Tensor | None = None  # [1]
    input_zero_point: Tensor | None = None  # int8 [1]
    weight_zero_point: Tensor | None = None  # int8, shaped like `weight_scale`, from `qmin` to `qmax`

    @staticmethod
    def list_required_tensors(scheme: LinearScheme) -> list[str]:
        has_global_scale = scheme.number_format.has_global_scale
        field_names = ["weight_scale"]
        if has_global_scale:
            field_names.append("weight_global_scale")
        if scheme.weight_zero_point:
            field_names.append("weight_zero_point")
        if scheme.smoothing:
            field_names.append("folded_smoothing" if scheme.fold else "input_smoothing")
        if scheme.has_input_range:
            field_names.append("input_global_scale" if has_global_scale else "input_scale")
        if scheme.zero_point:
            field_names.append("input_zero_point")
        return field_names

    def transform_weight(self, weight: Tensor) -> Tensor:
        """Apply the layer's online smoothing and rotation to its float `weight`. Returns float32."""
        return transform_weight(weight, self.input_smoothing, self.scheme.hadamard)

    def expand_weight_scale(self, shape: Sequence[int]) -> Tensor:
        """Return the float32 scale of each element of a weight of the unpacked `shape`."""
        return self.scheme.number_format.expand_scales(self.weight_scale, self.weight_global_scale, shape)

    def expand_weight_zero_point(self, shape: Sequence[int]) -> Tensor | None:
        """Return the int8 zero point of each element of a weight of the unpacked `shape`, or None if symmetric."""
        if self.weight_zero_point is None:
            return None
        return expand_groups(self.weight_zero_point, self.scheme.number_format.group_size, shape)

    def dequantize_weight(self, packed: Tensor) -> Tensor:
        """Return the float32 weight that `packed` represents, in the basis of the transformed input."""
        number_format = self.scheme.number_format
        return number_format.dequantize(packed, self.weight_scale, self.weight_global_scale, self.weight_zero_point)


@dataclass(frozen=True)
class AttentionQParams(_LayerTensors):
    """The scheme and qparams of one attention. A tensor is None if the scheme does not use it.

    K's scale is folded into the query before the query is quantized, so `q_scale` includes it. With
    `scale: token`, K and V are divided by `k_scale` and `v_scale` first, and then by their run-time scales.
    """

    scheme: AttentionScheme
    k_scale: Tensor  # [1, kv_width]
    v_scale: Tensor  # [1, kv_width]
    q_scale: Tensor | None = None  # [1, num_heads]
    k_smoothing: Tensor | None = None  # [kv_width]; divides K and multiplies Q before their rotation
    q_zero_point: Tensor | None = None  # int8 [1], like the next two
    k_zero_point: Tensor | None = None
    v_zero_point: Tensor | None = None

    @staticmethod
    def list_required_tensors(scheme: AttentionScheme) -> list[str]:
        field_names = ["k_scale", "v_scale"]
        if scheme.query == "static":
            field_names.append("q_scale")
        if scheme.is_rotated:
            field_names.append("k_smoothing")
        if scheme.zero_point:
            field_names += ["q_zero_point", "k_zero_point", "v_zero_point"]
        return field_names

    @property
    def key_divisor(self) -> Tensor:
        """[kv_width]: the total factor that divides each channel of K, and therefore multiplies the query's."""
        return self.k_scale[0] if self.k_smoothing is None else self.k_scale[0] * self.k_smoothing

    def with_format(self, kv_format: str) -> "AttentionQParams":
        """Return the same ranges in another 8-bit format: a scale is the range divided by the format's `qmax`."""
        scheme = self.scheme.override({"format": kv_format}, f"the KV format {kv_format}")
        ratio = self.scheme.number_format.qmax / scheme.number_format.qmax
        return dataclasses.replace(
            self,
            scheme=scheme,
            k_scale=self.k_scale * ratio,
            v_scale=self.v_scale * ratio,
            q_scale=None if self.q_scale is None else self.q_scale * ratio**2,
        )


LayerQParams = LinearQParams | AttentionQParams


@dataclass
class QParams:
    """The schemes and qparams of a model, keyed by the checkpoint's module names. Float operators are absent.

    `tensors` is the form that is stored in safetensors files, keyed by `<module name>.<field name>`. Passes use
    `get_linear`, `get_attention` and `set_layer` instead.
    """

    linears: dict[str, LinearScheme] = field(default_factory=dict)
    attentions: dict[str, AttentionScheme] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    rotation: bool = False  # of the residual stream
    gelu: GeluVariant = "model"

    def get_linear(self, name: str) -> LinearQParams:
        scheme = self.linears[name]
        return LinearQParams(scheme, **self._select_tensors(name, LinearQParams.list_required_tensors(scheme)))

    def get_attention(self, name: str) -> AttentionQParams:
        scheme = self.attentions[name]
        return AttentionQParams(scheme, **self._select_tensors(name, AttentionQParams.list_required_tensors(scheme)))

    def set_layer(self, name: str, layer: LayerQParams) -> None:
        """Store the scheme and the tensors of `layer`."""
        if isinstance(layer, LinearQParams):
            self.linears[name] = layer.scheme
        else:
            self.attentions[name] = layer.scheme
        self.tensors.update(flatten_qparams({name: layer}))

    def set_layers(self, layers: Mapping[str, LayerQParams]) -> None:
        """Store each of `layers`, which is keyed by module name."""
        for name, layer in layers.items():
            self.set_layer(name, layer)

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "QParams":
        """Return a copy of the schemes with other `tensors`, in the stored form."""
        return dataclasses.replace(
            self, linears=dict(self.linears), attentions=dict(self.attentions), tensors=dict(tensors)
        )

    def with_kv_format(self, kv_format: str) -> "QParams":
        """Return the same calibration for a KV cache in another format."""
        require_choice("kv_format", kv_format, KV_FORMATS)
        if kv_format != "float" and not self.attentions:
            raise InputError(f"the artifact was calibrated with a float cache, so it has no scales for {kv_format}")
        linear_tensors = {key: tensor for key, tensor in self.tensors.items() if _get_layer_name(key) in self.linears}
        converted = self.with_tensors(linear_tensors)
        converted.attentions.clear()
        if kv_format != "float":
            for name in self.attentions:
                converted.set_layer(name, self.get_attention(name).with_format(kv_format))
        return converted

    @property
    def needs_host(self) -> bool:
        """Whether attention reads its spans on the host, which prevents CUDA graph capture."""
        return any(scheme.probabilities != "float" for scheme in self.attentions.values())

    @property
    def has_fp8_kernels(self) -> bool:
        """Whether qlevels 3 and 4 need FP8 instructions."""
        schemes = self._get_schemes().values()
        return any(
            scheme.has_kernel and scheme.number_format.storage_dtype == torch.float8_e4m3fn for scheme in schemes
        )

    def list_simulated_modules(self) -> list[str]:
        """Return the operators that have no kernel, and so are fake-quantized at qlevels 3 and 4."""
        return [name for name, scheme in self._get_schemes().items() if not scheme.has_kernel]

    def list_required_keys(self) -> set[str]:
        """Return the keys that `tensors` must have, given the schemes."""
        fields = {name: LinearQParams.list_required_tensors(scheme) for name, scheme in self.linears.items()}
        fields |= {name: AttentionQParams.list_required_tensors(scheme) for name, scheme in self.attentions.items()}
        return {f"{name}.{field_name}" for name in fields for field_name in fields[name]}

    def have_equal_scalars(self, names: Sequence[str], field_names: Iterable[str]) -> bool:
        """Return whether the layers `names` agree on each one-element field. An absent tensor counts as 0."""
        for field_name in field_names:
            values = {float(self.tensors.get(f"{name}.{field_name}", 0)) for name in names}
            if len(values) != 1:
                return False
        return True

    def validate(self) -> None:
        """Raise `InputError` for a missing or unexpected tensor, and for a scale that is not positive and finite."""
        required_keys = self.list_required_keys()
        missing_keys = required_keys - self.tensors.keys()
        if missing_keys:
            raise InputError(f"the qparams lack {min(missing_keys)}")
        unexpected_keys = self.tensors.keys() - required_keys
        if unexpected_keys:
            raise InputError(f"the qparams contain {min(unexpected_keys)}, which the schemes do not use")
        for key, tensor in self.tensors.items():
            if key.endswith(".weight_zero_point"):
                _validate_weight_zero_point(key, self.get_linear(_get_layer_name(key)))
            elif key.endswith(".weight_scale"):
                _validate_weight_scale(key, tensor, self.linears[_get_layer_name(key)].number_format.scale_type)
            elif not key.endswith("zero_point"):
                _validate_scale_values(key, tensor, FLOAT32_SCALE)

    def validate_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Raise `InputError` unless exactly the quantized layers' weights are stored in their formats' dtypes."""
        expected_dtypes = {
            f"{name}.weight": scheme.number_format.storage_dtype for name, scheme in self.linears.items()
        }
        for name, dtype in expected_dtypes.items():
            if name not in weights or weights[name].dtype != dtype:
                raise InputError(f"{name} is missing, or is not stored as {dtype}, the dtype of its format")
        storage_dtypes = {number_format.storage_dtype for number_format in FORMATS.values()}
        for name, tensor in weights.items():
            if tensor.dtype in storage_dtypes and name not in expected_dtypes:
                raise InputError(f"{name} is stored as {tensor.dtype}, but no quantization format is listed for it")

    def _get_schemes(self) -> dict[str, LinearScheme | AttentionScheme]:
        return {**self.linears, **self.attentions}

    def _select_tensors(self, name: str, field_names: Iterable[str]) -> dict[str, Tensor]:
        return {field_name: self.tensors[f"{name}.{field_name}"] for field_name in field_names}


def flatten_qparams(layers: Mapping[str, LayerQParams]) -> dict[str, Tensor]:
    """Return the tensors of `layers` in the stored form, keyed by `<module name>.<field name>`."""
    return {
        f"{name}.{field_name}": tensor
        for name, layer in layers.items()
        for field_name, tensor in layer.get_tensors().items()
    }


def expand_to_query_heads(channels: Tensor, query_width: int, head_size: int) -> Tensor:
    """Repeat a per-channel vector of K or V for the query heads that share each KV head. Returns [1, query_width]."""
    heads_per_kv_head = query_width // channels.numel()
    return channels.view(-1, 1, head_size).expand(-1, heads_per_kv_head, -1).reshape(1, query_width)


def _validate_weight_scale(key: str, scale: Tensor, scale_type: ScaleType) -> None:
    if scale.dtype != scale_type.storage_dtype:
        raise InputError(f"{key} has dtype {scale.dtype}, expected {scale_type.storage_dtype}")
    _validate_scale_values(key, scale, scale_type)


def _validate_scale_values(key: str, scale: Tensor, scale_type: ScaleType) -> None:
    if not scale_type.is_valid(scale):
        raise InputError(f"{key} contains a zero, negative or non-finite value")


def _validate_weight_zero_point(key: str, layer: LinearQParams) -> None:
    zero_point = layer.weight_zero_point
    assert zero_point is not None
    expected_shape = list(layer.weight_scale.shape)
    if zero_point.dtype != torch.int8 or list(zero_point.shape) != expected_shape:
        raise InputError(f"{key} is {zero_point.dtype} {list(zero_point.shape)}, expected torch.int8 {expected_shape}")
    number_format = layer.scheme.number_format
    if zero_point.min() < number_format.qmin or zero_point.max() > number_format.qmax:
        raise InputError(f"{key} contains a value outside [{number_format.qmin}, {number_format.qmax}]")


def _get_layer_name(key: str) -> str:
    return key.rpartition(".")[0]
