import numpy as np
import pytest
import torch

from octavo.quant.algorithms.observers import (
    ChannelStatsObserver,
    HessianObserver,
    MSEObserver,
    PercentileObserver,
    TokenSampler,
    clamp_channel_amax,
)


def create_normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def update_in_batches(observer, x, batch_size=300):
    original = x.clone()
    for batch in x.split(batch_size):
        observer.update(batch)
    assert torch.equal(x, original), "the observer modified its input"
    return observer


def test_channel_stats_match_numpy_and_contain_zero():
    x = create_normal(1000, 8)
    x[:, 0] += 10
    stats = update_in_batches(ChannelStatsObserver(), x)
    values = x.double().numpy()
    np.testing.assert_array_equal(stats.min, values.min(0, initial=0))
    np.testing.assert_array_equal(stats.max, values.max(0, initial=0))
    np.testing.assert_array_equal(stats.amax, np.abs(values).max(0))
    np.testing.assert_allclose(stats.rms, np.sqrt(np.square(values).mean(0)), rtol=1e-5)


@pytest.mark.parametrize("percentile", [100, 99.9, 95])
def test_percentiles_match_numpy_across_batches(percentile):
    values = create_normal(6977)
    minimum, maximum = update_in_batches(PercentileObserver(percentile, len(values)), values).compute_range()
    assert minimum.item() == np.percentile(values, 100 - percentile, method="lower")
    assert maximum.item() == np.percentile(values, percentile, method="higher")


def test_mse_threshold_is_within_two_percent_of_exhaustive_search():
    x = torch.distributions.Laplace(0, 1).icdf(torch.rand(1000, 500, generator=torch.Generator().manual_seed(0)))
    threshold = update_in_batches(MSEObserver(x.abs().max()), x).compute_threshold()

    def compute_error(bound):
        return (torch.fake_quantize_per_tensor_affine(x, float(bound) / 127, 0, -127, 127) - x).square().sum()

    best_error = min(compute_error(bound) for bound in torch.linspace(4, 16, 49))
    assert compute_error(threshold) < 1.02 * best_error < 0.8 * compute_error(x.abs().max())


def test_hessian_matches_float64():
    x = create_normal(1000, 16)
    hessian = update_in_batches(HessianObserver(), x).hessian
    torch.testing.assert_close(hessian.double(), x.double().T @ x.double(), rtol=1e-5, atol=1e-3)


def test_token_sampler_includes_the_absmax_token():
    x = create_normal(900, 4)
    x[417, 2] = -50
    tokens = update_in_batches(TokenSampler(fraction=0.01), x).get_tokens()
    assert len(tokens) == 3 * (3 + 1)
    assert tokens.min() == -50


def test_near_zero_channels_are_clamped_to_a_tenth_of_the_median():
    assert clamp_channel_amax(torch.tensor([0.0, 3.0, 20.0, 30.0, 900.0])).tolist() == [2, 3, 20, 30, 900]
