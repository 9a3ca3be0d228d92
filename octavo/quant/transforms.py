"""Online smoothing and Hadamard rotation: `transform_input(x) @ transform_weight(w).T` equals `x @ w.T`."""

from torch import Tensor

from octavo import ops


def transform_input(x: Tensor, smoothing: Tensor | None, hadamard: int) -> Tensor:
    """Divide `x` ([num_tokens, in_features]) by `smoothing`, and rotate each block of `hadamard` channels.

    Returns float32. `smoothing` is [in_features] or None, and a `hadamard` of 0 disables the rotation.
    """
    return ops.transform(x, None if smoothing is None else 1 / smoothing, hadamard)


def transform_weight(weight: Tensor, smoothing: Tensor | None, hadamard: int) -> Tensor:
    """Multiply `weight` ([out_features, in_features]) by `smoothing`, and rotate it like `transform_input`."""
    return ops.transform(weight, smoothing, hadamard)
