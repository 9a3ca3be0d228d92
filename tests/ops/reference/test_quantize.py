"""The constants that the quantization operators cache."""

import torch
from scipy.linalg import hadamard
from torch import nn

from octavo import ops
from octavo.ops.reference.quantize import _get_rotation_matrix, get_hadamard_matrix

HADAMARD_SIZE = 16


class Rotation(nn.Module):
    def forward(self, x):
        return ops.transform(x, None, HADAMARD_SIZE)


def test_transform_matches_scipy_after_first_call_in_export():
    """`torch.export` runs the operator on FakeTensors, which must not enter the cache of matrices."""
    get_hadamard_matrix.cache_clear()
    _get_rotation_matrix.cache_clear()
    identity = torch.eye(HADAMARD_SIZE)
    torch.export.export(Rotation(), (identity,))
    assert Rotation()(identity).tolist() == (hadamard(HADAMARD_SIZE) / HADAMARD_SIZE**0.5).tolist()
