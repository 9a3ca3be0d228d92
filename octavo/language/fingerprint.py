"""Fingerprints of a model's weights, which do not depend on the float dtype that stores the values."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor

from octavo.utils.hashing import hash_tensors

PROBE_ELEMENTS = 1024
SAMPLES_PER_TENSOR = 61
SAMPLED_FINGERPRINT_LENGTH = 16


def compute_fingerprint(weights: Mapping[str, Tensor]) -> str:
    """Hash every value of every tensor. A lossless cast, such as bfloat16 to float32, keeps the result."""
    return hash_tensors((name, _cast_to_canonical_dtype(weights[name])) for name in sorted(weights))


def compute_sampled_fingerprint(weights: Mapping[str, Tensor]) -> str:
    """Compute the `fingerprint` that artifacts up to 0.3.0 store, which covers about 61 values of each tensor."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        values = weights[name].flatten()
        stride = len(values) // SAMPLES_PER_TENSOR + 1
        digest.update(name.encode())
        digest.update(values[::stride].float().cpu().numpy().tobytes())
    return digest.hexdigest()[:SAMPLED_FINGERPRINT_LENGTH]


def _cast_to_canonical_dtype(tensor: Tensor) -> Tensor:
    """Cast to the first of bfloat16, float16 and float32 that holds every value exactly."""
    if tensor.dtype not in (torch.float16, torch.float32, torch.float64):
        return tensor
    probe = tensor.flatten()[:PROBE_ELEMENTS]
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        if tensor.dtype == dtype:
            break
        # The probe rules out most lossy casts without a pass over the whole tensor.
        if _is_lossless_cast(probe, dtype) and _is_lossless_cast(tensor, dtype):
            return tensor.to(dtype)
    return tensor


def _is_lossless_cast(tensor: Tensor, dtype: torch.dtype) -> bool:
    return torch.equal(tensor.to(dtype).to(tensor.dtype), tensor)
