"""Octavo's number formats as compressed-tensors `QuantizationArgs` fields."""

from typing import Any, NamedTuple

import torch

from octavo.quant.recipe import LinearScheme

QuantizationFields = dict[str, Any]


class FormatMapping(NamedTuple):
    compression_format: str
    weights: QuantizationFields
    dynamic_inputs: QuantizationFields  # for activations whose scales are computed at run time

    @property
    def static_inputs(self) -> QuantizationFields:
        return self.dynamic_inputs | {"strategy": "tensor", "dynamic": False}


_INT8 = {"num_bits": 8, "type": "int"}
_FP8 = {"num_bits": 8, "type": "float"}
_MXFP8 = _FP8 | {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}
_INT4 = {"num_bits": 4, "type": "int", "strategy": "group"}  # the scheme supplies `group_size`
_MXFP4 = _MXFP8 | {"num_bits": 4}
_NVFP4 = {
    "num_bits": 4,
    "type": "float",
    "strategy": "tensor_group",
    "group_size": 16,
    "scale_dtype": torch.float8_e4m3fn,
}
_PER_CHANNEL = {"strategy": "channel"}
_PER_TOKEN = {"strategy": "token", "dynamic": True}

# Keyed by `LinearScheme.format`.
FORMAT_MAPPINGS: dict[str, FormatMapping] = {
    "int8": FormatMapping("int-quantized", weights=_INT8 | _PER_CHANNEL, dynamic_inputs=_INT8 | _PER_TOKEN),
    "fp8": FormatMapping("float-quantized", weights=_FP8 | _PER_CHANNEL, dynamic_inputs=_FP8 | _PER_TOKEN),
    "fp8-block": FormatMapping(
        "float-quantized",
        weights=_FP8 | {"strategy": "block", "block_structure": [128, 128]},
        dynamic_inputs=_FP8 | {"strategy": "group", "group_size": 128, "dynamic": True},
    ),
    "mxfp8": FormatMapping("mxfp8-quantized", weights=_MXFP8, dynamic_inputs=_MXFP8 | {"dynamic": True}),
    "mxfp4": FormatMapping("mxfp4-pack-quantized", weights=_MXFP4, dynamic_inputs=_MXFP4 | {"dynamic": True}),
    "int4": FormatMapping("pack-quantized", weights=_INT4, dynamic_inputs={}),  # weight-only
    "nvfp4": FormatMapping("nvfp4-pack-quantized", weights=_NVFP4, dynamic_inputs=_NVFP4 | {"dynamic": "local"}),
}

_STATIC_FP8 = _FP8 | {"symmetric": True, "dynamic": False}
# Keyed by the `kv_scales` option of `export`.
KV_CACHE_FIELDS = {"tensor": _STATIC_FP8 | {"strategy": "tensor"}, "head": _STATIC_FP8 | {"strategy": "attn_head"}}


def is_packed_to_int32(scheme: LinearScheme) -> bool:
    """Return whether the scheme's weights are stored in the `pack-quantized` format."""
    return scheme.weight_only and scheme.number_format.element.is_integer
