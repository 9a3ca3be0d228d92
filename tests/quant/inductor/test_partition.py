"""Compiled qlevel 4 graphs against the uncompiled and float graphs, on three blocks of real models' widths."""

import shutil
from typing import NamedTuple

import pytest
import torch

import octavo
from octavo.ops.cpu.int8_gemm import has_int8_kernels
from tests import tiny
from tests.support.oracles import compute_kl, compute_logits

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not has_int8_kernels(), reason="only real INT8 kernels are compiled"),
    pytest.mark.skipif(not shutil.which("g++"), reason="g++ is not installed"),
]

# With SmolLM2-135M's widths and epsilon, these tests share their cached packages with the accuracy gate.
SMOLLM2_CONFIG = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "rms_norm_eps": 1e-5,
}
BERT_LARGE_CONFIG = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
PROMPTS = tiny.sample_prompts(1, 63, 140, 300)
NUM_DECODED_TOKENS = 150


class ModelVariants(NamedTuple):
    float_model: octavo.Model
    uncompiled: octavo.Model
    compiled: octavo.Model


def load_variants(architecture, config, directory):
    model = tiny.build_model(architecture, num_hidden_layers=3, initializer_range=0.02, **config)
    checkpoint = tiny.save_checkpoint(model, directory / "float")
    octavo.calibrate(checkpoint, directory / "artifact", calibration="sample", calibration_samples=2)
    return ModelVariants(
        float_model=octavo.load(checkpoint, device="cpu"),
        uncompiled=octavo.load(directory / "artifact", device="cpu", compile=False),
        compiled=octavo.load(directory / "artifact", device="cpu", compile=True),
    )


@pytest.fixture(scope="module")
def decoders(tmp_path_factory):
    return load_variants("llama", SMOLLM2_CONFIG, tmp_path_factory.mktemp("decoder"))


def generate_tokens(model, prompts, **options):
    result = model.generate(prompts, max_new_tokens=70, stop_ids=[], **options)
    assert result["compiled"]
    return [output["tokens"] for output in result["outputs"]]


def test_compiled_decoder_tokens_are_independent_of_batching(decoders):
    expected = generate_tokens(decoders.compiled, PROMPTS)
    assert [generate_tokens(decoders.compiled, [prompt])[0] for prompt in PROMPTS] == expected
    for batching in ({"cache": "preallocated"}, {"step_tokens": 37}, {"cache_tokens": 448}):
        assert generate_tokens(decoders.compiled, PROMPTS, **batching) == expected


def test_compiled_beam_search_is_independent_of_cache_type(decoders):
    expected = generate_tokens(decoders.compiled, PROMPTS[:2], beams=2)
    assert generate_tokens(decoders.compiled, PROMPTS[:2], beams=2, cache="preallocated") == expected


def test_compiled_decode_logits_are_bit_identical_to_prefill_logits(decoders):
    """A last-bit difference rarely changes a token of three blocks, but often does in a full model."""
    model = decoders.compiled
    decode_logits = model.compute_logits(PROMPTS[3], model.engine_graph, NUM_DECODED_TOKENS)
    prefill_logits = model.compute_logits(PROMPTS[3], model.engine_graph)
    assert torch.equal(decode_logits, prefill_logits)


def test_compiled_decoder_kl_matches_uncompiled_in_prefill_and_decode(decoders):
    float_logits, uncompiled_logits, compiled_logits = [
        model.compute_logits(PROMPTS[3], model.engine_graph, NUM_DECODED_TOKENS) for model in decoders
    ]
    for rows in (slice(-NUM_DECODED_TOKENS), slice(-NUM_DECODED_TOKENS, None)):
        expected_kl = compute_kl(float_logits[rows], uncompiled_logits[rows], True)
        assert compute_kl(float_logits[rows], compiled_logits[rows], True) == pytest.approx(expected_kl, rel=0.2)


def test_compiled_encoder_error_matches_uncompiled(tmp_path):
    encoders = load_variants("bert", BERT_LARGE_CONFIG, tmp_path)
    prompts = tiny.sample_prompts(1, 63, 140, 384)
    float_logits = compute_logits(encoders.float_model, prompts)
    expected_error = (compute_logits(encoders.uncompiled, prompts) - float_logits).norm().item()
    actual_error = (compute_logits(encoders.compiled, prompts) - float_logits).norm().item()
    assert encoders.compiled.describe()["compiled"]
    assert actual_error == pytest.approx(expected_error, rel=0.2)
