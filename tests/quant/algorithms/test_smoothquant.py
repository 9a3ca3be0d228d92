import torch

from octavo.quant.algorithms.smoothquant import compute_smoothing, select_smoothing
from octavo.quant.recipe import LinearScheme


def test_alpha_one_half_equalizes_input_and_weight_ranges():
    input_amax = torch.tensor([1.0, 4.0, 100.0])
    weight_amax = torch.tensor([4.0, 1.0, 1.0])
    smoothing = compute_smoothing(input_amax, weight_amax, alpha=0.5)
    torch.testing.assert_close(input_amax / smoothing, weight_amax * smoothing)


def test_search_selects_the_vector_that_removes_an_outlier_channel():
    torch.manual_seed(0)
    channel_gain = torch.ones(64)
    channel_gain[5] = 100
    x = torch.randn(128, 64) * channel_gain
    weight = torch.randn(32, 64) / channel_gain
    candidates = [torch.ones(64), channel_gain, channel_gain.square()]
    assert select_smoothing(candidates, x, weight, LinearScheme(scale="static")) is channel_gain
