"""The reference attention functions against float64 oracles."""

import pytest
import torch

from octavo import ops
from octavo.ops.reference.attention import attend_fixed_length_batch, attend_with_mask
from octavo.ops.registry import REFERENCE_IMPLEMENTATIONS
from tests.ops.attention_cases import CACHE_OPTIONS, compute_expected_output, create_paged_arguments

HEAD_SIZE = 8
SEQ_LEN = 5
NUM_SEQUENCES = 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.float8_e4m3fn])
@pytest.mark.parametrize(("beams", "page_size"), [(1, 64), (3, 64), (1, 320)])
def test_paged_attention_matches_float64_oracle(dtype, beams, page_size):
    arguments = create_paged_arguments(dtype, beams=beams, page_size=page_size)
    actual = REFERENCE_IMPLEMENTATIONS[ops.paged_attention](**arguments)
    torch.testing.assert_close(actual.double(), compute_expected_output(**arguments), atol=3e-6, rtol=0)


@pytest.mark.parametrize("options", CACHE_OPTIONS, ids=str)
@pytest.mark.parametrize("beams", [1, 3])
def test_paged_attention_with_window_or_token_scales_matches_float64_oracle(beams, options):
    arguments = create_paged_arguments(torch.int8, beams=beams, **options)
    actual = REFERENCE_IMPLEMENTATIONS[ops.paged_attention](**arguments)
    torch.testing.assert_close(actual.double(), compute_expected_output(**arguments), atol=3e-6, rtol=0)


def compute_dense_attention(query, key, value, causal, probabilities, window=SEQ_LEN):
    """Attend each sequence of SEQ_LEN tokens in float64. Two query heads share the one KV head."""
    query = query.double().view(NUM_SEQUENCES, SEQ_LEN, 2, HEAD_SIZE)
    scores = torch.einsum("sqhd,skd->shqk", query, key.double().view(NUM_SEQUENCES, SEQ_LEN, -1)) / HEAD_SIZE**0.5
    if causal:
        scores += torch.full((SEQ_LEN, SEQ_LEN), -torch.inf).triu(1)
        scores += torch.full((SEQ_LEN, SEQ_LEN), -torch.inf).tril(-window)
    probs = scores.softmax(-1)
    if probabilities == "int8":
        probs = (probs * 255).round() / 255
    elif probabilities == "bfloat16":
        probs = probs.bfloat16().double()
    output = torch.einsum("shqk,skd->sqhd", probs, value.double().view(NUM_SEQUENCES, SEQ_LEN, -1))
    return output.reshape(NUM_SEQUENCES * SEQ_LEN, -1).float()


@pytest.mark.parametrize("probabilities", ["float", "int8", "bfloat16"])
@pytest.mark.parametrize("causal", [False, True])
def test_packed_masked_and_windowed_attention_match_float64_oracle(causal, probabilities):
    torch.manual_seed(0)
    num_tokens = NUM_SEQUENCES * SEQ_LEN
    query = torch.randn(num_tokens, 2 * HEAD_SIZE)
    key, value = torch.randn(2, num_tokens, HEAD_SIZE)
    expected = compute_dense_attention(query, key, value, causal, probabilities)

    spans = torch.tensor([[start, SEQ_LEN, SEQ_LEN, start] for start in range(0, num_tokens, SEQ_LEN)])
    packed_output = ops.attention(query, key, value, spans, HEAD_SIZE, causal, probabilities=probabilities)
    torch.testing.assert_close(packed_output, expected)

    mask = torch.ones(NUM_SEQUENCES, SEQ_LEN, SEQ_LEN, dtype=torch.bool)
    kv_shape = (NUM_SEQUENCES, 1, SEQ_LEN, HEAD_SIZE)
    masked_output = attend_with_mask(
        query, key.view(kv_shape), value.view(kv_shape), mask.tril() if causal else mask, probabilities=probabilities
    )
    torch.testing.assert_close(masked_output, expected)

    if causal:
        torch.testing.assert_close(
            attend_fixed_length_batch(query, key, value, SEQ_LEN, HEAD_SIZE, probabilities), expected
        )


@pytest.mark.parametrize("window", [1, 3, SEQ_LEN])
def test_attention_with_sliding_window_and_token_scales_matches_float64_oracle(window):
    torch.manual_seed(0)
    num_tokens = NUM_SEQUENCES * SEQ_LEN
    query = torch.randn(num_tokens, 2 * HEAD_SIZE)
    key_q, value_q = torch.randint(-127, 128, (2, num_tokens, HEAD_SIZE), dtype=torch.int8)
    key_scale, value_scale = torch.rand(2, num_tokens, 1) / 64
    key = key_q * key_scale
    value = value_q * value_scale
    expected = compute_dense_attention(query, key, value, causal=True, probabilities="float", window=window)

    spans = torch.tensor([[start, SEQ_LEN, SEQ_LEN, start] for start in range(0, num_tokens, SEQ_LEN)])
    options = {"window": window, "key_token_scale": key_scale, "value_token_scale": value_scale}
    torch.testing.assert_close(ops.attention(query, key_q, value_q, spans, HEAD_SIZE, True, **options), expected)
    torch.testing.assert_close(
        attend_fixed_length_batch(query, key, value, SEQ_LEN, HEAD_SIZE, window=window), expected
    )
