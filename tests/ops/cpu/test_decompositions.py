"""The decompositions that Inductor compiles, against the PyTorch functions that they replace, in float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from octavo.ops.cpu.decompositions import (
    compute_factored_transform,
    compute_gelu,
    compute_nonpositive_exp,
    compute_silu,
)

INPUTS = torch.cat([torch.linspace(-40, 40, 80001), torch.tensor([-1e30, -1e4, 1e4, 1e30])])


@pytest.mark.parametrize(
    ("decomposition", "reference"),
    [
        pytest.param(compute_silu, F.silu, id="silu"),
        pytest.param(compute_gelu, F.gelu, id="gelu"),
        pytest.param(partial(compute_gelu, approximate="tanh"), partial(F.gelu, approximate="tanh"), id="gelu_tanh"),
    ],
)
def test_activation_matches_float64(decomposition, reference):
    torch.testing.assert_close(decomposition(INPUTS).double(), reference(INPUTS.double()), atol=3e-6, rtol=2e-7)


def test_exp_matches_float64_and_is_exact_at_zero_and_minus_infinity():
    x = -INPUTS.abs()
    torch.testing.assert_close(compute_nonpositive_exp(x).double(), x.double().exp(), atol=1e-7, rtol=3e-5)
    assert compute_nonpositive_exp(torch.tensor([0, -torch.inf])).tolist() == [1, 0]


@pytest.mark.parametrize("size", [1, 2, 16, 64, 256])
def test_factored_transform_matches_sylvester_matrix(size):
    torch.manual_seed(size)
    x = torch.randn(3, 512)
    multiplier = torch.rand(512)
    matrix = torch.ones(1, 1).double()
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1, 1], [1, -1]]).double() / 2**0.5, matrix)
    expected = ((x * multiplier).double().view(3, -1, size) @ matrix).flatten(1)
    torch.testing.assert_close(compute_factored_transform(x, multiplier, size), expected.float())
