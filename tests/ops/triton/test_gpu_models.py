"""Whole models on a GPU: batch invariance, and agreement of trained weights with the CPU."""

import pytest
import torch

import octavo
from octavo.data import SAMPLE_DIRECTORY, read_corpus
from octavo.ops.dispatch import EXPERIMENTAL_KERNELS_VARIABLE
from octavo.ops.triton.attention_config import BATCH_INVARIANT_VARIABLE
from tests import tiny

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

WIDE_SHAPES = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "num_key_value_heads": 2}


def test_batch_invariant_tokens_are_equal_alone_batched_chunked_and_preempted(tmp_path, monkeypatch):
    monkeypatch.setenv(BATCH_INVARIANT_VARIABLE, "1")
    float_model = tiny.build_model("llama", **WIDE_SHAPES)
    octavo.calibrate(
        float_model, tmp_path, calibration="sample", calibration_samples=4, tokenizer=tiny.build_tokenizer(True)
    )
    model = octavo.load(tmp_path, device="cuda")
    prompts = tiny.sample_prompts(*range(20, 620, 50))

    def generate_tokens(**batching):
        result = model.generate(prompts, max_new_tokens=150, stop_ids=(), **batching)
        return [output["tokens"] for output in result["outputs"]]

    expected = generate_tokens(sequences=1)
    assert generate_tokens() == expected
    assert generate_tokens(step_tokens=100) == expected
    assert generate_tokens(cache_tokens=1024) == expected


@pytest.fixture(scope="module")
def text_tokens():
    return tiny.build_tokenizer(True)(read_corpus(SAMPLE_DIRECTORY / "articles.jsonl"))["input_ids"]


@pytest.fixture(scope="module")
def trained_checkpoint(text_tokens, tmp_path_factory):
    pairs = [([], text_tokens[start : start + 63]) for start in range(0, len(text_tokens) - 63, 16)]
    model = tiny.train_decoder(tiny.build_model("llama"), pairs, steps=100, batch=8)
    return tiny.save_checkpoint(model, tmp_path_factory.mktemp("trained"))


@pytest.mark.parametrize(
    "recipe",
    [
        "default",
        {"attention": {"scale": "token", "query": "token"}},
        {"linear": {"format": "int4", "group_size": 64, "weight_zero_point": True}},
    ],
    ids=["default", "token_scales", "int4"],
)
@pytest.mark.parametrize("experimental", ["0", "1"])
def test_trained_llama_has_same_kl_on_gpu_and_cpu(
    recipe, experimental, trained_checkpoint, text_tokens, tmp_path, monkeypatch
):
    monkeypatch.setenv(EXPERIMENTAL_KERNELS_VARIABLE, experimental)
    octavo.calibrate(trained_checkpoint, tmp_path, calibration="sample", calibration_samples=8, recipe=recipe)
    windows = [text_tokens[start : start + 64] for start in range(0, 1024, 64)]

    def compute_log_probs(source, device, dtype):
        model = octavo.load(source, device=device, dtype=dtype, compile=False)
        return torch.cat([model.compute_logits(window).cpu() for window in windows]).log_softmax(1)

    expected = compute_log_probs(trained_checkpoint, "cpu", "float32")

    def measure_kl(device):
        actual = compute_log_probs(tmp_path, device, "bfloat16")
        return torch.nn.functional.kl_div(actual, expected, reduction="batchmean", log_target=True).item()

    assert measure_kl("cuda") == pytest.approx(measure_kl("cpu"), rel=0.2)
