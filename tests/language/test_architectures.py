"""Float logits of each architecture, against transformers."""

import pytest

import octavo
from tests import tiny
from tests.support.oracles import assert_same_logits

VARIANTS = [
    *((architecture, {}) for architecture in tiny.ARCHITECTURES),
    ("bert", {"hidden_act": "gelu_new"}),
    ("bert", {"hidden_act": "gelu_python", "type_vocab_size": 16}),
    ("gptj", {"rotary_dim": 32, "n_inner": 96, "tie_word_embeddings": True, "activation_function": "gelu_accurate"}),
    ("llama", {"num_key_value_heads": 1, "tie_word_embeddings": True, "rope_parameters": None}),
    ("llama", {"head_dim": 48, "attention_bias": True, "mlp_bias": True}),
]


@pytest.mark.parametrize(("architecture", "config_overrides"), VARIANTS)
def test_float_logits_match_transformers(architecture, config_overrides):
    reference = tiny.build_model(architecture, **config_overrides)
    assert_same_logits(octavo.load(reference, dtype="float32"), reference)
