"""The Q/K norm and scaled rotary angles against transformers, and their fusion into `rope_store`."""

import pytest
import torch
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm, Qwen3RotaryEmbedding, apply_rotary_pos_emb

from octavo import ops

HEAD_SIZE = 16
ORIGINAL_LENGTH = 32
EPS = 0.1


def create_rotary_embedding(**rope_parameters):
    config = Qwen3Config(
        head_dim=HEAD_SIZE,
        max_position_embeddings=ORIGINAL_LENGTH,
        rope_parameters={"rope_theta": 100.0, "factor": 4.0} | rope_parameters,
    )
    return Qwen3RotaryEmbedding(config)


def compute_expected_angles(embedding, positions):
    cos, sin = embedding(torch.zeros(1), positions[None])
    return torch.stack([cos[0], sin[0]], dim=1)[..., : HEAD_SIZE // 2]


@pytest.mark.parametrize("length", [5, ORIGINAL_LENGTH, ORIGINAL_LENGTH + 1, 100])
def test_dynamic_ntk_angles_match_transformers(length):
    embedding = create_rotary_embedding(rope_type="dynamic")
    positions = torch.arange(length, dtype=torch.int32)
    frequencies = ops.ntk_frequencies(embedding.inv_freq, torch.full_like(positions, length), 4.0, ORIGINAL_LENGTH)
    expected = compute_expected_angles(embedding, positions)
    torch.testing.assert_close(ops.rotary_angles(positions, frequencies), expected, atol=2e-5, rtol=0)


def test_rope_store_with_norms_and_token_scales_matches_transformers():
    torch.manual_seed(0)
    positions = torch.arange(7)
    query, key, value = torch.randn(3, 7, 2, HEAD_SIZE) * torch.logspace(-2, 2, 7)[:, None, None]
    query_norm = Qwen3RMSNorm(HEAD_SIZE, EPS).requires_grad_(False)
    key_norm = Qwen3RMSNorm(HEAD_SIZE, EPS).requires_grad_(False)
    query_norm.weight.uniform_(0.5, 2)
    key_norm.weight.uniform_(0.5, 2)
    embedding = create_rotary_embedding(rope_type="yarn", original_max_position_embeddings=8)
    cos, sin = embedding(query, positions[None])
    expected_query, expected_key = apply_rotary_pos_emb(query_norm(query), key_norm(key), cos[0], sin[0])

    kv_cache = torch.zeros(2, 2, 2, 64, HEAD_SIZE, dtype=torch.int8)
    scale_cache = torch.zeros(2, 2, 2, 64, 1)
    slots = positions + 60  # crosses a page boundary
    query_q, query_scale = ops.rope_store(
        query=query.flatten(1),
        key=key.flatten(1),
        value=value.flatten(1),
        angles=ops.rotary_angles(positions, embedding.inv_freq, embedding.attention_scaling),
        interleaved=False,
        layer=kv_cache,
        slots=slots,
        query_multiplier=None,
        key_multiplier=None,
        value_multiplier=None,
        dynamic=True,
        scale_cache=scale_cache,
        query_norm_weight=query_norm.weight,
        key_norm_weight=key_norm.weight,
        eps=EPS,
    )
    actual_key, actual_value = (kv_cache * scale_cache)[:, slots // 64, :, slots % 64].unbind(1)
    actual_query = query_q.view(query.shape) * query_scale[:, :, None]
    for actual, expected in ((actual_query, expected_query), (actual_key, expected_key), (actual_value, value)):
        lsb = expected.abs().amax(2, keepdim=True) / 127
        assert ((actual - expected).abs() <= 0.501 * lsb).all()
