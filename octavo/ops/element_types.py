"""The element types of the number formats: each one's range, rounding rule and storage layout."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

MIN_AMAX = 1e-12  # keeps the scale of an all-zero row invertible
INT4_OFFSET = 8  # added to a signed INT4 value to store it as an unsigned nibble


def pack_nibbles(nibbles: Tensor) -> Tensor:
    """Pack uint8 values below 16 in pairs along the last dimension. The even column is a byte's low nibble."""
    return nibbles[..., 0::2] | (nibbles[..., 1::2] << 4)


def unpack_nibbles(packed: Tensor) -> Tensor:
    """Invert `pack_nibbles`."""
    return torch.stack([packed & 0xF, packed >> 4], dim=-1).flatten(-2)


class ElementType(ABC):
    """A set of representable values in [`qmin`, `qmax`], packed along the last dimension into `storage_dtype`."""

    name: str
    bits: int
    storage_dtype: torch.dtype
    qmin: float
    qmax: float
    is_integer: bool = False

    def __repr__(self) -> str:
        return self.name

    @property
    def pack_factor(self) -> int:
        """The number of values in one element of `storage_dtype`."""
        return 8 * self.storage_dtype.itemsize // self.bits

    @abstractmethod
    def round(self, x: Tensor) -> Tensor:
        """Round float32 `x` to the nearest representable values, ties to even, and saturate. Returns float32."""

    @abstractmethod
    def pack_(self, x: Tensor, zero_point: int | Tensor = 0) -> Tensor:
        """Round float32 `x` and return it in the storage layout. Overwrites `x`. Only integers use `zero_point`."""

    def unpack(self, packed: Tensor) -> Tensor:
        """Return the values of `packed` in a new, contiguous float32 tensor."""
        return packed.to(torch.float32, memory_format=torch.contiguous_format, copy=True)

    def compute_scale(self, amax: Tensor) -> Tensor:
        """Return the float32 symmetric scale that maps `amax` to `qmax`."""
        return amax.float().clamp(min=MIN_AMAX) / float(self.qmax)

    def get_packed_shape(self, shape: Sequence[int]) -> torch.Size:
        """Return the shape that a tensor of the unpacked `shape` has in `storage_dtype`."""
        return torch.Size([*shape[:-1], -(-shape[-1] // self.pack_factor)])

    def get_unpacked_shape(self, packed_shape: Sequence[int]) -> torch.Size:
        return torch.Size([*packed_shape[:-1], packed_shape[-1] * self.pack_factor])


class _Integer(ElementType):
    is_integer = True

    def round(self, x: Tensor) -> Tensor:
        return x.round().clamp_(self.qmin, self.qmax)

    def _quantize_(self, x: Tensor, zero_point: int | Tensor) -> Tensor:
        """Round `x`, add `zero_point` and saturate, in place."""
        x = x.round_()
        if isinstance(zero_point, Tensor) or zero_point != 0:
            x = x.add_(zero_point)
        return x.clamp_(self.qmin, self.qmax)


class _Int8(_Integer):
    name = "int8"
    bits = 8
    storage_dtype = torch.int8
    qmin = -128
    qmax = 127

    def pack_(self, x: Tensor, zero_point: int | Tensor = 0) -> Tensor:
        return self._quantize_(x, zero_point).to(self.storage_dtype)


class _Int4(_Integer):
    """compressed-tensors' layout: column 8j + i, plus INT4_OFFSET, is bits 4i to 4i + 3 of little-endian word j."""

    name = "int4"
    bits = 4
    storage_dtype = torch.int32
    qmin = -8
    qmax = 7

    def pack_(self, x: Tensor, zero_point: int | Tensor = 0) -> Tensor:
        nibbles = self._quantize_(x, zero_point).add_(INT4_OFFSET).to(torch.uint8)
        return pack_nibbles(nibbles).contiguous().view(self.storage_dtype)

    def unpack(self, packed: Tensor) -> Tensor:
        return unpack_nibbles(packed.contiguous().view(torch.uint8)).float().sub_(INT4_OFFSET)


class _Float8E4M3(ElementType):
    name = "e4m3"
    bits = 8
    storage_dtype = torch.float8_e4m3fn
    qmin = -448.0
    qmax = 448.0

    def round(self, x: Tensor) -> Tensor:
        return x.clamp(self.qmin, self.qmax).to(self.storage_dtype).float()

    def pack_(self, x: Tensor, zero_point: int | Tensor = 0) -> Tensor:
        return x.clamp_(self.qmin, self.qmax).to(self.storage_dtype)


class _Float4E2M1(ElementType):
    """A sign bit and a 3-bit index into (0, 0.5, 1, 1.5, 2, 3, 4, 6), packed by `pack_nibbles`."""

    name = "e2m1"
    bits = 4
    storage_dtype = torch.uint8
    qmin = -6.0
    qmax = 6.0

    def round(self, x: Tensor) -> Tensor:
        x = x.clamp(self.qmin, self.qmax)
        spacing = (x.abs() / 2).floor_().clamp_(0.5, 2)
        return x.div_(spacing).round_().mul_(spacing)

    def pack_(self, x: Tensor, zero_point: int | Tensor = 0) -> Tensor:
        magnitude = self.round(x).abs_()
        # The index is a concave, piecewise linear function of the magnitude, so no table lookup is needed.
        index = (2 * magnitude).minimum(magnitude + 2).minimum(magnitude / 2 + 4).to(torch.uint8)
        sign_bit = (x < 0).to(torch.uint8) << 3
        return pack_nibbles(index | sign_bit)

    def unpack(self, packed: Tensor) -> Tensor:
        nibbles = unpack_nibbles(packed)
        index = (nibbles & 0x7).float()
        magnitude = (index / 2).maximum(index - 2).maximum(2 * index - 8)
        return torch.where(nibbles > 0x7, -magnitude, magnitude)


INT8 = _Int8()
INT4 = _Int4()
E4M3 = _Float8E4M3()
E2M1 = _Float4E2M1()

# The operator schemas pass a dtype instead of a format, so each element type needs a distinct storage dtype.
_ELEMENT_TYPES = {element.storage_dtype: element for element in (INT8, INT4, E4M3, E2M1)}


def get_element_type(storage_dtype: torch.dtype) -> ElementType:
    """Look up an operator's `dtype` argument. Code outside the operators uses its scheme's `NumberFormat` instead."""
    return _ELEMENT_TYPES[storage_dtype]


def upcast_input(x: Tensor) -> Tensor:
    """Return the values of an operator's float or packed input in a new, contiguous float32 tensor."""
    if x.dtype in _ELEMENT_TYPES:
        return get_element_type(x.dtype).unpack(x)
    return x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def cast_output_(x: Tensor, dtype: torch.dtype, zero_point: int | Tensor = 0) -> Tensor:
    """Convert an operator's float32 result to its output `dtype`, which is float or quantized. Overwrites `x`."""
    if dtype in _ELEMENT_TYPES:
        return get_element_type(dtype).pack_(x, zero_point)
    return x.to(dtype)
