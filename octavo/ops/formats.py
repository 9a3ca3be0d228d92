"""The number formats. Each combines an element type, a group shape and a scale type."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from octavo.errors import InputError
from octavo.ops import element_types, groups
from octavo.ops.element_types import MIN_AMAX, ElementType
from octavo.ops.scale_types import E4M3_SCALE, E8M0_SCALE, FLOAT32_SCALE, ScaleType


@dataclass(frozen=True)
class NumberFormat:
    """How a matrix is quantized and stored: `x = (unpack(packed) - zero_point) * expand_scales(scales)`."""

    name: str
    element: ElementType
    group_size: int = 0  # columns that share a scale; 0 is the whole row
    group_rows: int = 1  # weight rows that share a scale
    scale_type: ScaleType = FLOAT32_SCALE
    has_kernel: bool = False  # a GEMM kernel takes weights and activations in this format
    has_weight_only_kernel: bool = False  # a GEMM kernel takes weights in this format and float activations

    @property
    def qmin(self) -> float:
        return self.element.qmin

    @property
    def qmax(self) -> float:
        return self.element.qmax

    @property
    def storage_dtype(self) -> torch.dtype:
        """The dtype of packed tensors, and the `dtype` argument that selects this format in an operator."""
        return self.element.storage_dtype

    @property
    def scale_dtype(self) -> torch.dtype:
        return self.scale_type.storage_dtype

    @property
    def has_global_scale(self) -> bool:
        return self.scale_type.has_global_scale

    @property
    def bytes_per_element(self) -> float:
        """The size of one packed value, excluding scales."""
        return self.element.bits / 8

    @property
    def activation_format(self) -> "NumberFormat":
        """This format as applied to activations, whose groups never span tokens."""
        return replace(self, group_rows=1)

    def round(self, x: Tensor) -> Tensor:
        """Round float32 `x`, already divided by its scale, to the nearest representable values. Returns float32."""
        return self.element.round(x)

    def pack(self, x: Tensor, zero_point: int | Tensor = 0) -> Tensor:
        """Round float32 `x`, already divided by its scale, add `zero_point`, and convert to the storage layout."""
        return self.pack_(x.clone(), zero_point)

    def pack_(self, x: Tensor, zero_point: int | Tensor = 0) -> Tensor:
        """Like `pack`, but overwrite `x` instead of copying it."""
        return self.element.pack_(x, zero_point)

    def unpack(self, packed: Tensor) -> Tensor:
        """Return the unscaled values of `packed` in a new float32 tensor."""
        return self.element.unpack(packed)

    def get_packed_shape(self, shape: Sequence[int]) -> torch.Size:
        return self.element.get_packed_shape(shape)

    def get_unpacked_shape(self, packed_shape: Sequence[int]) -> torch.Size:
        return self.element.get_unpacked_shape(packed_shape)

    def get_scale_shape(self, shape: Sequence[int]) -> torch.Size:
        """Return [num_row_groups, num_column_groups] for a matrix of the unpacked `shape`."""
        num_rows, num_columns = shape
        num_column_groups = math.ceil(num_columns / self.group_size) if self.group_size else 1
        return torch.Size([math.ceil(num_rows / self.group_rows), num_column_groups])

    def view_as_groups(self, x: Tensor) -> Tensor:
        """Reshape the matrix `x` to [num_row_groups, group_rows, num_column_groups, group_size], padding with zeros."""
        return groups.view_as_groups(x, self.group_rows, self.group_size)

    def compute_group_amax(self, x: Tensor) -> Tensor:
        """Return the absmax of each group of the matrix `x`, as float32 of `get_scale_shape(x.shape)`."""
        return groups.compute_group_amax(x, self.group_rows, self.group_size)

    def compute_scale(self, amax: Tensor) -> Tensor:
        """Return the unencoded float32 scale that maps `amax`, of any shape, to `qmax`."""
        return self.element.compute_scale(amax)

    def compute_asymmetric_qparams(self, minimum: Tensor, maximum: Tensor) -> tuple[Tensor, Tensor]:
        """Return the float32 scale and int8 zero point that map [`minimum`, `maximum`] to [`qmin`, `qmax`].

        The element type must be an integer type, and the range must contain 0.
        """
        scale = (maximum - minimum).clamp(min=MIN_AMAX) / (self.qmax - self.qmin)
        zero_point = (self.qmin - minimum / scale).round().to(torch.int8)
        return scale, zero_point

    def compute_global_scale(self, tensor_amax: Tensor) -> Tensor | None:
        """Return the float32 [1] factor that maps the largest group scale to the E4M3 maximum, or None if unused."""
        if not self.has_global_scale:
            return None
        return (element_types.E4M3.qmax * self.qmax / tensor_amax.float().clamp(min=MIN_AMAX)).view(1)

    def compute_group_scales(self, group_amax: Tensor, global_scale: Tensor | None = None) -> Tensor:
        """Return the scale of each group as it is stored, in `scale_dtype`."""
        return self.scale_type.encode(group_amax, self.element, global_scale)

    def expand_scales(self, scales: Tensor, global_scale: Tensor | None, shape: Sequence[int]) -> Tensor:
        """Decode stored `scales` to one float32 scale per element of a matrix of the unpacked `shape`."""
        return groups.expand_groups(self.scale_type.decode(scales, global_scale), self.group_size, shape)

    def dequantize(
        self, packed: Tensor, scales: Tensor, global_scale: Tensor | None = None, zero_points: Tensor | None = None
    ) -> Tensor:
        """Return the float32 matrix that `packed`, its stored `scales` and its groups' `zero_points` represent."""
        values = self.unpack(packed)
        if zero_points is not None:
            values.sub_(groups.expand_groups(zero_points, self.group_size, values.shape))
        return values.mul_(self.expand_scales(scales, global_scale, values.shape))


INT8 = NumberFormat("int8", element_types.INT8, has_kernel=True, has_weight_only_kernel=True)
FP8 = NumberFormat("fp8", element_types.E4M3, has_kernel=True, has_weight_only_kernel=True)
FP8_BLOCK = NumberFormat("fp8-block", element_types.E4M3, group_size=128, group_rows=128, has_kernel=True)
MXFP8 = NumberFormat("mxfp8", element_types.E4M3, group_size=32, scale_type=E8M0_SCALE)
NVFP4 = NumberFormat("nvfp4", element_types.E2M1, group_size=16, scale_type=E4M3_SCALE)
MXFP4 = NumberFormat("mxfp4", element_types.E2M1, group_size=32, scale_type=E8M0_SCALE)
INT4 = NumberFormat("int4", element_types.INT4, group_size=128, has_weight_only_kernel=True)  # a scheme may regroup

FORMATS = {number_format.name: number_format for number_format in (INT8, FP8, FP8_BLOCK, MXFP8, NVFP4, MXFP4, INT4)}

_E4M3_NAN_BITS = 0x7F  # without the sign bit


def require_finite(name: str, x: Tensor) -> None:
    """Raise `InputError` if the tensor `x`, of any dtype, contains NaN or infinity."""
    if x.dtype == torch.float8_e4m3fn:  # has no `aminmax`, and no infinity
        is_finite = bool((x.view(torch.uint8) & _E4M3_NAN_BITS).max() < _E4M3_NAN_BITS)
    else:
        is_finite = not x.is_floating_point() or bool(torch.stack(x.aminmax()).isfinite().all())
    if not is_finite:
        raise InputError(f"{name} is not finite: the model's weights contain NaN or infinity")
