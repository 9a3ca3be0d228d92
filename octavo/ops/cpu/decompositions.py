"""Decompositions into elementwise arithmetic, which Inductor fuses. ATen's forms would compile to library calls."""

from collections.abc import Sequence

import torch
from torch import Tensor

from octavo.ops.cpu.inductor_utils import materialize
from octavo.ops.reference.quantize import get_hadamard_matrix, transform
from octavo.ops.registry import REFERENCE_IMPLEMENTATIONS

VECTOR_LANES = 16  # float32 lanes of an AVX-512 register

# Polynomial coefficients in ascending degree.
_EXP_COEFFICIENTS = (1, 1, 1 / 2, 1 / 6, 1 / 24, 1 / 120)  # Taylor series
_ERFC_COEFFICIENTS = (1, 0.0705230784, 0.0422820123, 0.0092705272, 0.0001520143, 0.0002765672, 0.0000430638)


def _compute_polynomial_power(x: Tensor, coefficients: Sequence[float], input_scale: float) -> Tensor:
    """Return float32 `polynomial(x * input_scale) ** -16`, by Horner's rule and repeated squaring."""
    scaled_coefficients = [coefficient * input_scale**degree for degree, coefficient in enumerate(coefficients)]
    acc = x.float() * scaled_coefficients[-1]
    for coefficient in reversed(scaled_coefficients[1:-1]):
        acc = (acc + coefficient) * x
    return (acc + scaled_coefficients[0]).square().square().square().square().reciprocal()


def compute_nonpositive_exp(x: Tensor) -> Tensor:
    """Approximate `exp(x)` for `x <= 0` as `exp(-x / 16) ** -16`. It is exact at 0 and at minus infinity."""
    return _compute_polynomial_power(x, _EXP_COEFFICIENTS, input_scale=-1 / 16)


def compute_silu(x: Tensor, inplace: bool = False) -> Tensor:
    """Approximate `F.silu`. `inplace` only matches its signature."""
    exp_term = compute_nonpositive_exp(-x.abs())
    return (x * torch.where(x < 0, exp_term, 1) / (1 + exp_term)).to(x.dtype)


def compute_gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """Approximate `F.gelu`, with erfc from Abramowitz and Stegun's formula 7.1.28."""
    if approximate != "none":
        return torch.ops.aten.gelu(x, approximate=approximate)
    magnitude = x.abs()
    twice_relu = x + magnitude
    erfc = _compute_polynomial_power(magnitude, _ERFC_COEFFICIENTS, input_scale=0.5**0.5)
    return ((twice_relu - magnitude * erfc) * 0.5).to(x.dtype)


def compute_factored_transform(x: Tensor, multiplier: Tensor | None, hadamard: int) -> Tensor:
    """Compute `ops.transform` with the Hadamard matrix as a Kronecker product: within vectors, then across them."""
    x = REFERENCE_IMPLEMENTATIONS[transform](x, multiplier, hadamard=0)
    if not hadamard:
        return x
    num_lanes = min(hadamard, VECTOR_LANES)
    inner_matrix = get_hadamard_matrix(num_lanes, x.device)
    outer_matrix = get_hadamard_matrix(hadamard // num_lanes, x.device)
    x = _multiply_strided(materialize(x), inner_matrix * hadamard**-0.5, stride=1)
    return _multiply_strided(x, outer_matrix, stride=num_lanes)


def _multiply_strided(x: Tensor, matrix: Tensor, stride: int) -> Tensor:
    """Multiply each set of `len(matrix)` channels of `x` that are `stride` apart by the square `matrix`."""
    blocks = x.unflatten(1, (-1, len(matrix), 1, stride))
    return materialize((blocks * matrix[:, :, None]).sum(2)).flatten(1)
