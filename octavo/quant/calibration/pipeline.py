"""Quantization of a model one block at a time, so that only one block's weights are in memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from octavo.errors import InputError
from octavo.ops.step import Sample, iter_batches
from octavo.quant.calibration.attention import AttentionCalibrator
from octavo.quant.calibration.block import BlockResult, LoadedBlock
from octavo.quant.calibration.calibrator import Calibrator, count_passes, start_pass
from octavo.quant.calibration.compensation import CompensatingQuantizer
from octavo.quant.calibration.linear import InputCalibrator
from octavo.quant.calibration.scheme_assignment import needs_data
from octavo.quant.calibration.smoothing import SmoothingCalibrator
from octavo.quant.calibration.weights import QuantizedLayers, WeightCalibrator, apply_group_qparams
from octavo.quant.graph.folding import fold_smoothing, plan_residual_rotation
from octavo.quant.graph.specs import BlockSpec
from octavo.quant.graph.traced_model import TracedModel
from octavo.quant.qparams import LayerQParams, QParams
from octavo.quant.simulation.fake_quant import ClippingCounter
from octavo.quant.simulation.interpreter import NodeValues, select_live_values

BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}

WeightLoader = Callable[[], Mapping[str, Tensor]]  # reads the stored weights of one finished block


class BlockwiseQuantizer(ABC):
    """Quantizes the embedding, each transformer layer and the head.

    Pass every entry of `blocks`, in order, to either `quantize_block` or `skip_block`. `weights` is read one block at
    a time, so it may stream from disk.
    """

    def __init__(
        self, traced: TracedModel, weights: Mapping[str, Tensor], schemes: QParams, device: torch.device
    ) -> None:
        self.traced = traced.with_gelu(schemes.gelu)
        self.blocks = self.traced.blocks
        self.schemes = schemes
        self._weights = weights
        self._device = device
        self._rotations = plan_residual_rotation(self.traced, weights) if schemes.rotation else {}

    @abstractmethod
    def quantize_block(self, spec: BlockSpec) -> BlockResult:
        """Return the block's qparams and the weights to store."""

    @abstractmethod
    def skip_block(self, spec: BlockSpec, finished_qparams: QParams, load_weights: WeightLoader) -> None:
        """Advance past a block that an interrupted run has already quantized, with `finished_qparams`."""

    def _load_block(self, spec: BlockSpec) -> LoadedBlock:
        return LoadedBlock(self.traced, spec, self.schemes, self._weights, self._rotations, self._device)


class BlockwiseCalibrator(BlockwiseQuantizer):
    """Calibrates each block on its activations for `samples`, and counts clipping on `held_out`.

    If no scheme needs data, the samples may be empty, and are not run.
    """

    def __init__(
        self,
        traced: TracedModel,
        weights: Mapping[str, Tensor],
        schemes: QParams,
        *,
        samples: Sequence[Sample],
        held_out: Sequence[Sample] = (),
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(traced, weights, schemes, device)
        if not needs_data(schemes):
            samples = held_out = ()
        elif not any(sample.tokens for sample in samples):
            raise InputError("the calibration data has no tokens, so no scale can be observed")
        self.token_count = sum(len(sample.tokens) for sample in samples)
        self._dtype = dtype
        self._inputs = self._create_batches(samples)
        self._held_out_inputs = self._create_batches(held_out)
        self._compensator: CompensatingQuantizer | None = None
        if any(scheme.error_compensation for scheme in schemes.linears.values()):
            self._compensator = CompensatingQuantizer(self.traced, self._inputs, device, dtype)
            self._inputs = self._compensator.float_inputs

    @torch.no_grad()
    def quantize_block(self, spec: BlockSpec) -> BlockResult:
        block = self._load_block(spec)
        folded_smoothing = self._fold_smoothing(block)

        input_calibrators = [InputCalibrator(group, block.weights, self.token_count) for group in block.groups]
        weight_calibrators = [WeightCalibrator(group, block.weights) for group in block.groups]
        attention_calibrators = [
            AttentionCalibrator(attention, self.schemes.attentions[attention.name]) for attention in block.attentions
        ]
        calibrators: list[Calibrator] = [*input_calibrators, *weight_calibrators, *attention_calibrators]
        if self._compensator is None:
            self._run_passes_and_advance(block, calibrators)
        else:
            self._run_passes(block, calibrators)

        layers = QuantizedLayers(qparams={}, weights={})
        pending_groups = {}
        for group, input_calibrator, weight_calibrator in zip(block.groups, input_calibrators, weight_calibrators):
            input_qparams = input_calibrator.compute_qparams()._replace(
                folded_smoothing=folded_smoothing.get(group.name)
            )
            if group.scheme.error_compensation:
                pending_groups[group.name] = input_qparams
            else:
                layers.update(weight_calibrator.quantize_weights(input_qparams))
        for calibrator in attention_calibrators:
            layers.qparams[calibrator.spec.name] = calibrator.compute_qparams()
        if self._compensator is not None:
            self._compensator.quantize_and_advance(block, layers, pending_groups)

        clipped_fractions = self._count_clipping_and_advance(block, layers.qparams)
        return block.create_result(layers.weights, layers.qparams, clipped_fractions)

    @torch.no_grad()
    def skip_block(self, spec: BlockSpec, finished_qparams: QParams, load_weights: WeightLoader) -> None:
        block = self._load_block(spec)
        block.fold_stored_smoothing(finished_qparams)  # folding changes the outputs' rounding errors
        if self._compensator is None:
            self._inputs = block.run(self._inputs, self._dtype)
        else:
            layers = _select_finished_layers(block, finished_qparams, load_weights(), self._device)
            self._compensator.quantize_and_advance(block, layers, pending_groups={})
        self._held_out_inputs = block.run(self._held_out_inputs, self._dtype)

    def _create_batches(self, samples: Sequence[Sample]) -> list[NodeValues]:
        batches = iter_batches(samples, BATCH_TOKENS[self._device.type], self.traced.is_causal, self._device)
        return [{self.traced.input_node: batch} for _, batch in batches]

    def _fold_smoothing(self, block: LoadedBlock) -> dict[str, Tensor]:
        """Calibrate the vectors of the groups with `fold: true`, fold them, and return them by group name."""
        calibrators = [
            SmoothingCalibrator(group, block.weights, self.token_count) for group in block.groups if group.scheme.fold
        ]
        self._run_passes(block, calibrators)
        # Folding one vector rescales the weights of another group, so all are computed first.
        vectors = {calibrator.group.name: calibrator.compute_smoothing() for calibrator in calibrators}
        for calibrator in calibrators:
            fold_smoothing(calibrator.group, vectors[calibrator.group.name], block.weights)
        return vectors

    def _run_passes(self, block: LoadedBlock, calibrators: Sequence[Calibrator], first_pass_index: int = 0) -> None:
        for pass_index in range(first_pass_index, count_passes(calibrators)):
            block.observe(self._inputs, self._dtype, start_pass(calibrators, pass_index))

    def _run_passes_and_advance(self, block: LoadedBlock, calibrators: Sequence[Calibrator]) -> None:
        """Run the calibrators' passes, and replace the calibration inputs by the block's outputs."""
        outputs = block.run(self._inputs, self._dtype, start_pass(calibrators, 0))
        self._run_passes(block, calibrators, first_pass_index=1)
        self._inputs = outputs

    def _count_clipping_and_advance(self, block: LoadedBlock, layers: Mapping[str, LayerQParams]) -> dict[str, float]:
        """Return each layer's clipped fraction, and replace the held-out inputs by the block's outputs."""
        qparams = QParams()
        qparams.set_layers(layers)
        counter = ClippingCounter(qparams, self._device, self._dtype)
        outputs = []
        for values in block.iter_node_values(self._held_out_inputs, self._dtype):
            for group in block.groups:
                counter.count_linear(group.linears[0], values)  # the group shares one input quantizer
            for attention in block.attentions:
                counter.count_attention(attention, values)
            outputs.append(select_live_values(block.nodes, values))
        self._held_out_inputs = outputs
        return counter.clipped_fractions


def _select_finished_layers(
    block: LoadedBlock, qparams: QParams, stored_weights: Mapping[str, Tensor], device: torch.device
) -> QuantizedLayers:
    """Return the block's quantized operators as an interrupted run stored them, on `device`."""
    layers = QuantizedLayers(qparams={}, weights={})
    for group in block.groups:
        for linear in group.linears:
            layers.qparams[linear.name] = qparams.get_linear(linear.name).to(device)
            layers.weights[linear.weight_name] = stored_weights[linear.weight_name].to(device)
    for attention in block.attentions:
        layers.qparams[attention.name] = qparams.get_attention(attention.name).to(device)
    return layers


class StoredQParamsQuantizer(BlockwiseQuantizer):
    """Rounds the float weights to nearest with the `qparams` of an earlier calibration. Needs no data."""

    def __init__(
        self, traced: TracedModel, weights: Mapping[str, Tensor], qparams: QParams, device: torch.device
    ) -> None:
        if any(scheme.rounding == "gptq" for scheme in qparams.linears.values()):
            raise InputError("--qparams cannot reproduce weights that GPTQ quantized: GPTQ needs the calibration data")
        super().__init__(traced, weights, qparams, device)
        self._qparams = qparams  # unlike other quantizers' `schemes`, these have tensors

    @torch.no_grad()
    def quantize_block(self, spec: BlockSpec) -> BlockResult:
        block = self._load_block(spec)
        block.fold_stored_smoothing(self._qparams)
        qparams: dict[str, LayerQParams] = {}
        quantized_weights: dict[str, Tensor] = {}
        for group in block.groups:
            stored = {name: self._qparams.get_linear(name).to(self._device) for name in group.names}
            qparams.update(stored)
            quantized_weights.update(apply_group_qparams(group, block.weights, stored))
        for attention in block.attentions:
            qparams[attention.name] = self._qparams.get_attention(attention.name)
        return block.create_result(quantized_weights, qparams, clipped_fractions={})

    def skip_block(self, spec: BlockSpec, finished_qparams: QParams, load_weights: WeightLoader) -> None:
        """Do nothing: no state passes from one block to the next."""
