"""Sequential requantization: each layer is fitted to the inputs that the quantized layers before it produce.

A gradient says little about which individual quantized values to change, while a layer's least-squares problem has a
closed form. Recovery therefore starts with this refit.
"""

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, distributed

from octavo.quant.algorithms.weight_quantizer import quantize_stacked_weights
from octavo.quant.calibration.sequential import PairedActivations
from octavo.quant.graph.specs import LinearGroup
from octavo.quant.graph.traced_model import TracedModel
from octavo.quant.qparams import QParams
from octavo.quant.recovery.master_weights import transform_float_weight
from octavo.quant.recovery.straight_through import StraightThroughInterpreter, StraightThroughLevel, pack_windows
from octavo.quant.simulation.interpreter import load_constants
from octavo.utils.logging import track_progress


@torch.no_grad()
def refit_weights(
    traced: TracedModel,
    float_weights: Mapping[str, Tensor],
    stored_weights: Mapping[str, Tensor],
    qparams: QParams,
    window_batches: Sequence[Tensor],
    dtype: torch.dtype,
) -> dict[str, Tensor]:
    """Return a new packed weight, on the CPU, for each quantized layer. The qparams do not change.

    Args:
        traced: The model.
        float_weights: The float weights, folded as the artifact's are.
        stored_weights: The artifact's weights.
        qparams: The artifact's qparams.
        window_batches: [num_windows, window_length] token ids. In a process group, each rank passes its own.
        dtype: The compute dtype.
    """
    device = window_batches[0].device
    create_interpreter = functools.partial(
        StraightThroughInterpreter, traced, window_length=window_batches[0].shape[1], device=device, dtype=dtype
    )
    activations = PairedActivations([{traced.input_node: pack_windows(windows)} for windows in window_batches])
    refitted_weights = {}
    for block in track_progress(traced.blocks, "refitting"):
        student_weights = load_constants(block.nodes, stored_weights, device, dtype)
        student = create_interpreter(block, student_weights, qparams)
        teacher = create_interpreter(block, load_constants(block.nodes, float_weights, device, dtype), QParams())
        groups = traced.group_linears(qparams.linears, block)
        for group in activations.iter_groups(block.nodes, groups, student, teacher):
            for weight_name, weight in _refit_group(traced, group, student.level, float_weights, activations).items():
                student_weights[weight_name] = weight
                refitted_weights[weight_name] = weight.cpu()
    return refitted_weights


def _refit_group(
    traced: TracedModel,
    group: LinearGroup,
    level: StraightThroughLevel,
    float_weights: Mapping[str, Tensor],
    activations: PairedActivations,
) -> dict[str, Tensor]:
    """Quantize the group's float weights by error-compensating GPTQ. Returns them packed, by parameter name."""
    layers = [transform_float_weight(traced, name, float_weights, level.qparams) for name in group.names]
    compensator = activations.observe_errors(group, level, torch.cat([weight for weight, _ in layers]))
    if distributed.is_initialized():
        compensator.all_reduce()
    packed_weights = quantize_stacked_weights(
        compensator.compute_weight(),
        [expanded_qparams for _, expanded_qparams in layers],
        group.scheme.number_format,
        compensator.hessian,
    )
    return {linear.weight_name: packed for linear, packed in zip(group.linears, packed_weights)}
