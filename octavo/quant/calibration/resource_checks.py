"""Lower bounds of a calibration's memory and disk use, to reject a job that cannot fit before it starts."""

from collections.abc import Mapping

import torch

from octavo.errors import InputError
from octavo.quant.graph.traced_model import TracedModel
from octavo.quant.qparams import QParams
from octavo.utils.device import get_free_memory

MIN_FLOAT_BYTES = 2  # per element of a float weight in a checkpoint
WORKING_BYTES = 8  # per weight element: the stored copy, the copy in the compute dtype, and the float32 copy


def require_calibration_memory(
    traced: TracedModel, schemes: QParams, token_count: int, device: torch.device, dtype: torch.dtype
) -> None:
    """Raise `InputError` unless `device` can hold one block's weights, and its inputs and outputs for every token."""
    linears = [spec for spec in traced.linears.values() if spec.block_index == 0]
    hidden_size = linears[0].in_features
    live_width = hidden_size
    if any(scheme.error_compensation for scheme in schemes.linears.values()):
        # The float and the quantized model both hold each layer's input for every token.
        live_width += max(spec.in_features for spec in linears)
    activation_bytes = 2 * token_count * live_width * dtype.itemsize
    weight_bytes = WORKING_BYTES * sum(spec.in_features * spec.out_features for spec in linears)
    required_bytes = activation_bytes + weight_bytes
    free_bytes = get_free_memory(device)
    if required_bytes > free_bytes:
        raise InputError(
            f"calibration needs at least {required_bytes / 1e9:.3g} GB of memory on {device}, including "
            f"{activation_bytes / 1e9:.3g} GB for {token_count:,} tokens, but {free_bytes / 1e9:.3g} GB is free; "
            "lower --calibration-samples or --max-length"
        )


def estimate_artifact_bytes(traced: TracedModel, schemes: QParams, parameter_shapes: Mapping[str, torch.Size]) -> float:
    """Return a lower bound of the artifact's size. `parameter_shapes` lists a tied weight once."""
    weight_bytes: dict[str, float] = {name: MIN_FLOAT_BYTES * shape.numel() for name, shape in parameter_shapes.items()}
    scale_bytes = 0
    for name, scheme in schemes.linears.items():
        weight_name = traced.linears[name].weight_name
        shape = traced.shapes[weight_name]
        number_format = scheme.number_format
        weight_bytes[weight_name] = number_format.bytes_per_element * shape.numel()
        scale_bytes += number_format.scale_dtype.itemsize * number_format.get_scale_shape(shape).numel()
    return sum(weight_bytes.values()) + scale_bytes
