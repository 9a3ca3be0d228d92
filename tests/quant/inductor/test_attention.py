"""The compiled encoder attention against the reference implementation."""

import shutil

import pytest
import torch

from octavo import ops
from octavo.quant.inductor.attention import create_encoder_attention
from tests.quant.inductor.eager import run_compiled_functions_eagerly


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="g++ is not installed")
def test_encoder_attention_is_within_one_lsb_of_reference():
    torch.manual_seed(0)
    spans = torch.tensor([[0, 1, 1, 0], [1, 2, 2, 1], [3, 63, 63, 3], [66, 512, 512, 66]])
    query, key, value = (40 * torch.randn(3, 578, 128)).clamp(-128, 127).to(torch.int8)
    options = {"causal": False, "value_scale": 2 * torch.rand(128), "dtype": torch.int8, "zero_point": -7}
    compiled_attention = create_encoder_attention()
    for query_scale in (torch.tensor([[4e-4, 3e-3]]), 3e-3 * torch.rand(578, 2)):
        expected = ops.attention(query, key, value, spans, 64, query_scale=query_scale, **options)
        actual = compiled_attention(query, key, value, spans, 64, query_scale=query_scale, **options)
        difference = actual.int() - expected
        assert difference.abs().max() <= 1
        assert difference.count_nonzero() < 0.02 * difference.numel()


def test_encoder_attention_with_token_scales_run_eagerly_matches_reference(monkeypatch):
    run_compiled_functions_eagerly(monkeypatch)
    torch.manual_seed(0)
    spans = torch.tensor([[0, 1, 1, 0], [1, 40, 40, 1]])
    query, key, value = (40 * torch.randn(3, 41, 32)).clamp(-128, 127).to(torch.int8)
    options = {
        "causal": False,
        "query_scale": 3e-3 * torch.rand(41, 2),
        "value_scale": torch.rand(32),
        "key_token_scale": torch.rand(41, 2),
        "value_token_scale": torch.rand(41, 2),
        "dtype": torch.float32,
    }
    expected = ops.attention(query, key, value, spans, 16, **options)
    actual = create_encoder_attention()(query, key, value, spans, 16, **options)
    torch.testing.assert_close(actual, expected, atol=0.05, rtol=0)  # in LSBs of the value
