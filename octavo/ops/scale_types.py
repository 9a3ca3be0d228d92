"""How the number formats compute and store the scale of a group of elements."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from octavo.ops.element_types import E4M3, ElementType


class ScaleType(ABC):
    """An encoding of positive scales in `storage_dtype`."""

    storage_dtype: torch.dtype
    has_global_scale: bool = False

    def __repr__(self) -> str:
        return type(self).__name__

    @abstractmethod
    def encode(self, amax: Tensor, element: ElementType, global_scale: Tensor | None) -> Tensor:
        """Return the stored scale of each group, given its float32 `amax`."""

    def decode(self, scales: Tensor, global_scale: Tensor | None) -> Tensor:
        """Return stored `scales` as float32 multipliers."""
        return scales.float() if global_scale is None else scales.float() / global_scale

    def is_valid(self, scales: Tensor) -> bool:
        """Return whether every stored scale is positive and finite."""
        multipliers = self.decode(scales, None)
        return bool((multipliers.isfinite() & (multipliers > 0)).all())


class _Float32Scale(ScaleType):
    storage_dtype = torch.float32

    def encode(self, amax: Tensor, element: ElementType, global_scale: Tensor | None) -> Tensor:
        return element.compute_scale(amax)


class _E8M0Scale(ScaleType):
    """The microscaling (MX) formats' power of two, stored as a biased exponent."""

    storage_dtype = torch.uint8
    EXPONENT_BIAS = 127
    NAN_BITS = 0xFF

    def encode(self, amax: Tensor, element: ElementType, global_scale: Tensor | None) -> Tensor:
        # ceil(log2(amax / qmax)), computed exactly. Rounding up means that no element saturates.
        mantissa, exponent = torch.frexp(amax.clamp(min=torch.finfo(torch.float32).tiny))
        qmax_mantissa, qmax_exponent = math.frexp(element.qmax)
        exponent = torch.where(mantissa > qmax_mantissa, exponent + 1, exponent)
        return (exponent + (self.EXPONENT_BIAS - qmax_exponent)).clamp(min=0).to(self.storage_dtype)

    def decode(self, scales: Tensor, global_scale: Tensor | None) -> Tensor:
        return torch.exp2(scales.float() - self.EXPONENT_BIAS)

    def is_valid(self, scales: Tensor) -> bool:
        return bool((scales != self.NAN_BITS).all())


class _E4M3Scale(ScaleType):
    """NVFP4's scale. E4M3 has a narrow range, so each scale is stored multiplied by a per-tensor global scale."""

    storage_dtype = E4M3.storage_dtype
    has_global_scale = True
    UNDERFLOW_SCALE = 0.125  # replaces a scale that rounds to zero, as in compressed-tensors

    def encode(self, amax: Tensor, element: ElementType, global_scale: Tensor | None) -> Tensor:
        if global_scale is None:
            raise ValueError("E4M3 group scales require global_scale, got None")
        scales = E4M3.round(global_scale * (amax / element.qmax))
        return scales.masked_fill(scales == 0, self.UNDERFLOW_SCALE).to(self.storage_dtype)


FLOAT32_SCALE = _Float32Scale()
E8M0_SCALE = _E8M0Scale()
E4M3_SCALE = _E4M3Scale()

_SCALE_TYPES = {scale_type.storage_dtype: scale_type for scale_type in (FLOAT32_SCALE, E8M0_SCALE, E4M3_SCALE)}


def get_scale_type(storage_dtype: torch.dtype) -> ScaleType:
    """Look up the dtype of an operator's `scales` argument. Code outside the operators uses a `NumberFormat`."""
    return _SCALE_TYPES.get(storage_dtype, FLOAT32_SCALE)  # any other float dtype decodes like float32
