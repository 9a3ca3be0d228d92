"""Calibration of the layers with `error_compensation`, on the inputs that they get in the quantized model."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from octavo.quant.algorithms.weight_quantizer import WeightQuantizer
from octavo.quant.calibration.block import LoadedBlock
from octavo.quant.calibration.linear import InputQParams
from octavo.quant.calibration.sequential import PairedActivations
from octavo.quant.calibration.smoothing import stack_weights
from octavo.quant.calibration.weights import QuantizedLayers, quantize_group, validate_hessian
from octavo.quant.graph.specs import LinearGroup
from octavo.quant.graph.traced_model import TracedModel
from octavo.quant.lowering.levels import FakeQuantLevel
from octavo.quant.qparams import QParams
from octavo.quant.simulation.fake_quant import EagerBackend, create_overrides
from octavo.quant.simulation.interpreter import Interpreter, NodeValues, load_constants
from octavo.quant.transforms import transform_weight


class CompensatingQuantizer:
    """Runs `inputs` through every block of both the float and the quantized model."""

    def __init__(
        self, traced: TracedModel, inputs: Sequence[NodeValues], device: torch.device, dtype: torch.dtype
    ) -> None:
        self._traced = traced
        self._activations = PairedActivations(inputs)
        self._device = device
        self._dtype = dtype

    @property
    def float_inputs(self) -> list[NodeValues]:
        """The float model's inputs to the next block. The list is updated in place."""
        return self._activations.teacher

    def quantize_and_advance(
        self, block: LoadedBlock, layers: QuantizedLayers, pending_groups: Mapping[str, InputQParams]
    ) -> None:
        """Quantize `pending_groups`, given by name, in execution order, and add them to `layers`.

        `layers` must already contain the block's other quantized operators.
        """
        qparams = QParams()
        qparams.set_layers(layers.qparams)
        float_weights = load_constants(block.nodes, block.weights, self._device, self._dtype)
        student_weights = float_weights | layers.weights
        level = FakeQuantLevel(EagerBackend(student_weights, self._device), qparams, self._dtype)
        overrides = create_overrides(self._traced, level, block.quantized_names)
        student = Interpreter(student_weights, overrides=overrides)

        groups = [group for group in block.groups if group.name in pending_groups]
        for group in self._activations.iter_groups(block.nodes, groups, student, Interpreter(float_weights)):
            quantized = self._quantize_group(group, block.weights, pending_groups[group.name], level)
            layers.update(quantized)
            student_weights.update(quantized.weights)
            qparams.set_layers(quantized.qparams)

    def _quantize_group(
        self, group: LinearGroup, weights: Mapping[str, Tensor], input_qparams: InputQParams, level: FakeQuantLevel
    ) -> QuantizedLayers:
        scheme = group.scheme
        weight = transform_weight(stack_weights(group, weights), input_qparams.smoothing, scheme.hadamard)
        # `level` quantizes an input only for a layer with complete qparams. It never reads these weight scales.
        quantizer = WeightQuantizer(
            weight, scheme.number_format, weight.abs().max(), has_zero_point=scheme.weight_zero_point
        )
        level.qparams.set_layer(group.name, input_qparams.create_layer_qparams(scheme, quantizer))
        compensator = self._activations.observe_errors(group, level, weight)
        validate_hessian(group, compensator.hessian)
        return quantize_group(group, compensator.compute_weight(), input_qparams, compensator.hessian)
