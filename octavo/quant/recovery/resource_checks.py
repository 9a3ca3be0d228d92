"""Lower bounds of a recovery's memory and disk use, to reject a job that cannot fit before it starts."""

import torch

from octavo.errors import InputError
from octavo.quant.graph.traced_model import TracedModel
from octavo.quant.qparams import QParams
from octavo.utils.device import get_free_memory

# Per quantized weight element. All four tensors are float32.
CHECKPOINT_BYTES = 12  # the master weight and Adam's two moments
TRAINING_BYTES = CHECKPOINT_BYTES + 4  # and the gradient


def require_training_memory(traced: TracedModel, qparams: QParams, device: torch.device, world_size: int) -> None:
    """Raise `InputError` unless `device` can hold one rank's shard of the training state."""
    element_count = _count_quantized_elements(traced, qparams)
    required_bytes = TRAINING_BYTES * element_count / world_size
    free_bytes = get_free_memory(device)
    if required_bytes > free_bytes:
        raise InputError(
            f"training {element_count:,} quantized weights needs at least {required_bytes / 1e9:.3g} GB of memory on "
            f"{device}, but {free_bytes / 1e9:.3g} GB is free; use torchrun to shard them over more devices"
        )


def estimate_peak_disk_bytes(traced: TracedModel, qparams: QParams, artifact_bytes: int) -> int:
    """Return a lower bound of the disk use. A checkpoint is kept while the next one, or the artifact, is written."""
    checkpoint_bytes = CHECKPOINT_BYTES * _count_quantized_elements(traced, qparams)
    return checkpoint_bytes + max(checkpoint_bytes, artifact_bytes)


def _count_quantized_elements(traced: TracedModel, qparams: QParams) -> int:
    return sum(traced.linears[name].in_features * traced.linears[name].out_features for name in qparams.linears)
