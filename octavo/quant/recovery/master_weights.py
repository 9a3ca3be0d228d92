"""The weights of a model in training. Each is a module whose `forward` returns the tensor that the graph reads."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from octavo import ops
from octavo.ops import element_types
from octavo.ops.formats import NumberFormat
from octavo.quant.algorithms.weight_quantizer import ExpandedQParams, expand_qparams
from octavo.quant.graph.analysis import get_constant_dtype
from octavo.quant.graph.traced_model import TracedModel
from octavo.quant.qparams import QParams
from octavo.quant.recovery.straight_through import round_straight_through

# Adam's peak learning rates. The first is in LSBs. The second is multiplied by sqrt(KL), which is proportional to the
# size of the model's errors.
QUANTIZED_WEIGHT_LR = 0.004
RELATIVE_SCALE_LR = 0.0065
TYPICAL_E4M3_LSB = 8  # the distance between adjacent E4M3 values at a typical scaled weight
INITIAL_OFFSET_FACTOR = 0.5  # moves a master away from the rounding boundary, so that gradient noise cannot cross it


class FrozenWeight(nn.Module):
    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        # FSDP shards only parameters, and only matrices are large enough to need it.
        self.tensor = nn.Parameter(tensor, requires_grad=False) if tensor.ndim == 2 else nn.Buffer(tensor)

    def forward(self) -> Tensor:
        return self.tensor


class MasterWeight(nn.Module, ABC):
    """A trainable float32 tensor, in units for which one learning rate suits every instance of the subclass."""

    def __init__(self, initial_value: Tensor) -> None:
        super().__init__()
        self.tensor = nn.Parameter(initial_value)

    @abstractmethod
    def get_peak_lr(self, initial_kl: float) -> float:
        """Return the learning rate before `--rate` and the schedule are applied."""

    @abstractmethod
    def to_stored(self, tensor: Tensor) -> Tensor:
        """Convert `tensor`, the unsharded value of `self.tensor`, to the form that an artifact stores."""


class QuantizedMasterWeight(MasterWeight):
    """A quantized weight before rounding, in units of its scale, and offset by its zero point."""

    def __init__(self, scaled_weight: Tensor, packed_weight: Tensor, number_format: NumberFormat) -> None:
        """Start between the artifact's value and the float weight, near enough to round to the artifact's value.

        GPTQ does not round to nearest, so the float weight itself may round to another value.
        """
        quantized = number_format.unpack(packed_weight)
        offset = scaled_weight - quantized
        while True:
            rounds_differently = number_format.round(quantized + offset) != quantized
            if not rounds_differently.any():
                break
            offset[rounds_differently] /= 2
        super().__init__(quantized.add_(offset, alpha=INITIAL_OFFSET_FACTOR))
        self._format = number_format

    def forward(self) -> Tensor:
        return round_straight_through(self.tensor, self._format.element)

    def get_peak_lr(self, initial_kl: float) -> float:
        lsb = TYPICAL_E4M3_LSB if self._format.element is element_types.E4M3 else 1
        return QUANTIZED_WEIGHT_LR * lsb

    def to_stored(self, tensor: Tensor) -> Tensor:
        return self._format.pack(tensor)


class RelativeScaleWeight(MasterWeight):
    """A norm weight or bias, trained as multiples of its initial entries, which folding spreads over a wide range."""

    def __init__(self, initial_vector: Tensor, compute_dtype: torch.dtype) -> None:
        super().__init__(torch.ones(initial_vector.shape))
        self.initial_vector = nn.Buffer(initial_vector)
        self._compute_dtype = compute_dtype

    def forward(self) -> Tensor:
        return self.to_stored(self.tensor).to(self._compute_dtype)

    def get_peak_lr(self, initial_kl: float) -> float:
        return RELATIVE_SCALE_LR * math.sqrt(initial_kl)

    def to_stored(self, tensor: Tensor) -> Tensor:
        return tensor * self.initial_vector


def transform_float_weight(
    traced: TracedModel, name: str, float_weights: Mapping[str, Tensor], qparams: QParams
) -> tuple[Tensor, ExpandedQParams]:
    """Return the layer's weight as calibration saw it before rounding, and the qparams of each element.

    The weight is float32 [out_features, in_features], on the device of `qparams`. `float_weights` must be folded.
    """
    layer = qparams.get_linear(name)
    weight = layer.transform_weight(float_weights[traced.linears[name].weight_name].to(layer.weight_scale.device))
    return weight, expand_qparams(layer, weight.shape)


def create_frozen_weights(
    traced: TracedModel, weights: Mapping[str, Tensor], dtype: torch.dtype, exclude: Collection[str] = ()
) -> dict[str, nn.Module]:
    """Wrap each constant of the graph that is not in `exclude`. Tied weights share one module."""
    modules_by_tensor_id: dict[int, nn.Module] = {}
    modules = {}
    for node in traced.graph.find_nodes(op="get_attr"):
        if node.target in exclude:
            continue
        weight = weights[node.target]
        if id(weight) not in modules_by_tensor_id:
            modules_by_tensor_id[id(weight)] = FrozenWeight(weight.to(get_constant_dtype(node, dtype)))
        modules[node.target] = modules_by_tensor_id[id(weight)]
    return modules


def create_student_weights(
    traced: TracedModel,
    float_weights: Mapping[str, Tensor],
    stored_weights: Mapping[str, Tensor],
    qparams: QParams,
    dtype: torch.dtype,
) -> dict[str, nn.Module]:
    """Make the quantized weights, norm weights and biases trainable, on the CPU, and freeze the other constants."""
    masters: dict[str, nn.Module] = {}
    for name, scheme in qparams.linears.items():
        weight_name = traced.linears[name].weight_name
        weight, expanded = transform_float_weight(traced, name, float_weights, qparams)
        scaled_weight = weight / expanded.scale
        if expanded.zero_point is not None:
            scaled_weight += expanded.zero_point
        packed_weight = stored_weights[weight_name].to(weight.device)
        masters[weight_name] = QuantizedMasterWeight(scaled_weight, packed_weight, scheme.number_format).cpu()
    for node in traced.graph.find_nodes(op="get_attr"):
        weight = stored_weights[node.target]
        if weight.ndim == 1 and any(user.target in (ops.norm, F.linear) for user in node.users):
            masters[node.target] = RelativeScaleWeight(weight, get_constant_dtype(node, dtype))
    return create_frozen_weights(traced, stored_weights, dtype, exclude=masters.keys()) | masters
