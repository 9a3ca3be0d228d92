"""The geometry of quantization groups: tiles of `group_rows` x `group_size` matrix elements that share a scale.

A `group_size` of 0 means the whole row. The last group of a row or column may be partial.
"""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor


def view_as_groups(x: Tensor, group_rows: int, group_size: int) -> Tensor:
    """Reshape the matrix `x` to [num_row_groups, group_rows, num_column_groups, group_size], padding with zeros."""
    group_size = group_size or x.shape[1]
    if x.shape[0] % group_rows or x.shape[1] % group_size:
        x = F.pad(x, (0, -x.shape[1] % group_size, 0, -x.shape[0] % group_rows))
    return x.unflatten(1, (-1, group_size)).unflatten(0, (-1, group_rows))


def compute_group_amax(x: Tensor, group_rows: int, group_size: int) -> Tensor:
    """Return the absmax of each group of the matrix `x`, as float32 [num_row_groups, num_column_groups]."""
    return view_as_groups(x, group_rows, group_size).abs().amax((1, 3)).float()


def expand_groups(group_values: Tensor, group_size: int, shape: Sequence[int]) -> Tensor:
    """Repeat one value per group to one per element of a matrix of `shape`.

    If `group_values` has fewer rows than the matrix, the groups are square.
    """
    num_rows, num_columns = shape
    if group_values.shape[0] != num_rows:
        group_values = group_values.repeat_interleave(group_size, 0)[:num_rows]
    if group_size == 0:
        return group_values.expand(num_rows, num_columns)
    return group_values.repeat_interleave(group_size, 1)[:, :num_columns]
