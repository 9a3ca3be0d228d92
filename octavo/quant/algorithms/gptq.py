"""GPTQ (Frantar, Ashkboos, Hoefler and Alistarh, 2022), with activation ordering and static scales."""

import torch
from torch import Tensor

from octavo.ops.formats import NumberFormat

DAMPING_FRACTION = 0.01  # of the mean diagonal; keeps the Hessian positive definite with dead or duplicate columns
MIN_MEAN_DIAGONAL = 1e-30
BLOCK_SIZE = 128  # columns whose errors are propagated to the remaining columns in one GEMM


def round_with_zero_point(x: Tensor, zero_point: Tensor | None, number_format: NumberFormat) -> Tensor:
    """Round float32 `x`, already divided by its scale, to the format's values minus `zero_point`."""
    if zero_point is None:
        return number_format.round(x)
    return x.round().add_(zero_point).clamp_(number_format.qmin, number_format.qmax).sub_(zero_point)


def compute_damped_cholesky(hessian: Tensor) -> Tensor:
    """Return the lower Cholesky factor, in float64, of `hessian` with damping added to its diagonal."""
    hessian = hessian.to(torch.float64, copy=True)
    hessian.diagonal().add_(DAMPING_FRACTION * hessian.diagonal().mean().clamp(min=MIN_MEAN_DIAGONAL))
    return torch.linalg.cholesky(hessian)


def run_gptq(
    weight: Tensor,
    expanded_scale: Tensor,
    hessian: Tensor,
    number_format: NumberFormat,
    expanded_zero_point: Tensor | None = None,
) -> Tensor:
    """Quantize `weight` column by column, compensating each column's error in the columns that remain.

    This is the equivalent LDL form of Chee, Cai, Kuleshov and De Sa (2023), which needs no inverse Hessian.

    Args:
        weight: float32 [out_features, in_features].
        expanded_scale: The scale of each element of `weight`.
        hessian: `x.T @ x` of the layer's inputs, [in_features, in_features].
        number_format: Defines the representable values.
        expanded_zero_point: The zero point of each element of `weight`, or None if the weights are symmetric.

    Returns:
        The unscaled quantized values, without the zero point, float32 [out_features, in_features].
    """
    # The loop runs backwards, so the inputs with the most energy come first and have the most columns to compensate.
    order = hessian.diagonal().argsort(stable=True)
    cholesky = compute_damped_cholesky(hessian[order][:, order])
    feedback = (cholesky / cholesky.diagonal()).float()

    # Transposed, so that each column is contiguous. A quantized column is overwritten with its quantized values.
    columns = weight.T[order]
    errors = columns.clone()
    scales = expanded_scale.T[order]
    zero_points = [None] * len(order) if expanded_zero_point is None else expanded_zero_point.T[order]
    for end in range(len(order), 0, -BLOCK_SIZE):
        start = max(end - BLOCK_SIZE, 0)
        for index in reversed(range(start, end)):
            quantized = round_with_zero_point(columns[index] / scales[index], zero_points[index], number_format)
            columns[index] = quantized
            error = errors[index].addcmul_(quantized, scales[index], value=-1)
            columns[start:index].addr_(feedback[index, start:index], error)
        columns[:start].addmm_(feedback[start:end, :start].T, errors[start:end])
    return columns[order.argsort()].T.contiguous()
