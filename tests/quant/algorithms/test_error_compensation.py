import pytest
import torch

from octavo.quant.algorithms.error_compensation import STEP_SIZE, ErrorCompensator
from octavo.quant.algorithms.gptq import DAMPING_FRACTION


@pytest.mark.parametrize("has_residual", [False, True])
def test_corrected_weight_matches_float64_ridge_regression(has_residual):
    torch.manual_seed(0)
    weight = torch.randn(12, 20)
    x = torch.randn(400, 20)
    input_error = 0.1 * (x @ torch.randn(20, 20) + torch.randn(400, 20))
    residual_error = x @ torch.randn(20, 12) if has_residual else torch.zeros(400, 12)

    compensator = ErrorCompensator(weight)
    for rows in torch.arange(400).split(150):
        compensator.update(x[rows], input_error[rows], residual_error[rows] if has_residual else None)

    ridge = (DAMPING_FRACTION * x.square().sum(0).mean()).sqrt() * torch.eye(20)
    output_error = input_error @ weight.T + residual_error
    design = torch.cat([x, ridge]).double()
    correction = torch.linalg.lstsq(design, torch.cat([output_error, torch.zeros(20, 12)]).double()).solution.T
    torch.testing.assert_close(compensator.compute_weight(), weight + STEP_SIZE * correction.float(), rtol=0, atol=1e-4)
