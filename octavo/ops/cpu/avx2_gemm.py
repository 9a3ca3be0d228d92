"""An exact INT8 GEMM for x86 CPUs that have AVX2 but not AVX-512 VNNI.

oneDNN's AVX2 kernel uses `vpmaddubsw`, which adds two adjacent uint8 x int8 products with 16-bit saturation. So each
weight is split into a dense part whose adjacent pairs cannot saturate, which oneDNN multiplies, and a sparse remainder
(about 1 weight in 150), which `embedding_bag` multiplies.

This is the only module that uses the private `torch.ops.onednn` operators.
"""

import torch
from torch import Tensor

from octavo.ops.cpu.inductor_utils import add_tensors
from octavo.ops.cpu.prepack_cache import PrepackCache
from octavo.ops.registry import LIBRARY

INT8_MAX_MAGNITUDE = 128
MAX_EXACT_FLOAT32_K = 1024  # float32 represents any sum of this many INT8 products exactly
MAX_PAIR_SUM = 128  # 255 times this fits in int16
INPUT_ZERO_POINT = 128  # oneDNN takes uint8 inputs
TRANSPOSE_BLOCK_ROWS = 240  # a transposed block stays in cache; a power of two would cause cache set conflicts

_CONVOLUTION_GEOMETRY = {"stride": [1, 1], "padding": [0, 0], "dilation": [1, 1], "groups": 1}


def compute_avx2_gemm(x_q: Tensor, weight: Tensor) -> Tensor:
    """Return int32 `x_q @ weight.T` for INT8 [M, K] and [N, K] matrices, with M > 0.

    The first call prepacks a copy of `weight`, which is cached until `weight` is modified or freed.
    """
    x_float = x_q.float()
    x_uint8 = (x_float + INPUT_ZERO_POINT).to(torch.uint8)
    x_channels_last = x_uint8[None, None].permute(0, 3, 1, 2)
    return torch.ops.octavo.packed_sums.default(x_channels_last, x_float, weight)


class _PrepackedSlice:
    """A K slice of a weight, prepacked as a 1 x 1 convolution because oneDNN's matmul would repack it on every call."""

    def __init__(self, weight: Tensor) -> None:
        out_features, self.in_features = weight.shape
        dense_weight = weight.clone(memory_format=torch.contiguous_format)
        pair_sums = dense_weight[:, :-1:2].short() + dense_weight[:, 1::2]
        rows, pair_indices = (pair_sums.abs() > MAX_PAIR_SUM).nonzero().T.contiguous()
        overflowing_sums = pair_sums[rows, pair_indices]
        remainders = overflowing_sums - overflowing_sums.sign() * MAX_PAIR_SUM
        columns = 2 * pair_indices
        dense_weight[rows, columns] -= remainders.to(torch.int8)

        # The remainders in CSR form.
        self._sparse_columns = columns
        self._sparse_row_offsets = torch.searchsorted(rows, torch.arange(out_features))
        self._sparse_values = remainders.float()

        weight_scales = torch.ones(out_features)
        packed_weight = torch.ops.onednn.qconv_prepack(
            weight=dense_weight[:, :, None, None],
            w_scales=weight_scales,
            x_scale=1.0,
            x_zp=INPUT_ZERO_POINT,
            x_shape=None,
            **_CONVOLUTION_GEOMETRY,
        )
        # Positional, because keyword parsing would add measurable overhead to every decode GEMM.
        self._convolution_arguments = (
            1.0,  # x_scale
            INPUT_ZERO_POINT,
            packed_weight,
            weight_scales,
            torch.zeros(out_features, dtype=torch.long),  # w_zero_point
            None,  # bias
            *_CONVOLUTION_GEOMETRY.values(),
            1.0,  # output_scale
            0,  # output_zero_point
            torch.float32,  # output_dtype
            "none",  # attr, the fused activation
            [],  # scalars
            "",  # algorithm
        )

    def multiply(self, x_channels_last: Tensor, x_float: Tensor) -> Tensor:
        """Return the int32 [M, N] accumulator, given the input as uint8 [1, K, 1, M] and as float32 [M, K]."""
        num_rows = len(x_float)
        dense_output = torch.ops.onednn.qconv_pointwise.default(x_channels_last, *self._convolution_arguments)
        transposed_acc = dense_output.view(-1, num_rows)
        for start in range(0, num_rows, TRANSPOSE_BLOCK_ROWS):
            transposed_block = _transpose_contiguous(x_float[start : start + TRANSPOSE_BLOCK_ROWS])
            sparse_output = torch.embedding_bag(
                transposed_block, self._sparse_columns, self._sparse_row_offsets, per_sample_weights=self._sparse_values
            )[0]
            transposed_acc.narrow(1, start, transposed_block.shape[1]).add_(sparse_output)
        return transposed_acc.T.int()


def _transpose_contiguous(x: Tensor) -> Tensor:
    """Return `x.T.contiguous()`. `channel_shuffle` computes it about three times as fast."""
    num_rows, num_columns = x.shape
    if num_rows > 1:
        x = torch.channel_shuffle(x.reshape(1, 1, 1, -1).permute(0, 3, 1, 2), num_rows)
    return x.view(num_columns, num_rows)


def _prepack_weight(weight: Tensor) -> list[_PrepackedSlice]:
    """Halve `weight` along K until oneDNN's float32 output is exact for any input, and prepack each slice."""
    max_row_l1_norm = weight.short().abs().sum(1).max()
    if max_row_l1_norm <= INT8_MAX_MAGNITUDE * MAX_EXACT_FLOAT32_K:
        return [_PrepackedSlice(weight)]
    first_half, second_half = weight.chunk(2, dim=1)
    return _prepack_weight(first_half) + _prepack_weight(second_half)


_PREPACKED_WEIGHTS = PrepackCache(_prepack_weight)


def _multiply_prepacked(x_channels_last: Tensor, x_float: Tensor, weight: Tensor) -> Tensor:
    weight_slices = _PREPACKED_WEIGHTS.get_prepacked(weight)
    if len(weight_slices) == 1:
        return weight_slices[0].multiply(x_channels_last, x_float)
    widths = [weight_slice.in_features for weight_slice in weight_slices]
    operands = zip(weight_slices, x_channels_last.split(widths, dim=1), x_float.split(widths, dim=1))
    return add_tensors(weight_slice.multiply(x_uint8, x) for weight_slice, x_uint8, x in operands)


def _fake_multiply_prepacked(x_channels_last: Tensor, x_float: Tensor, weight: Tensor) -> Tensor:
    return x_float.new_empty(x_float.shape[0], weight.shape[0], dtype=torch.int32)


# An opaque operator, so that compiled code can call back into the prepacked weight cache.
LIBRARY.define("packed_sums(Tensor image, Tensor wide, Tensor weight) -> Tensor")
LIBRARY.impl("packed_sums", _multiply_prepacked, "CPU")
torch.library.register_fake("octavo::packed_sums", _fake_multiply_prepacked, lib=LIBRARY)
