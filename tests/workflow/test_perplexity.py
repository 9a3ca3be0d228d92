"""The `perplexity` command, against transformers in float64."""

import pytest
import torch
import torch.nn.functional as F

import octavo
from octavo.data import SAMPLE_DIRECTORY, read_corpus
from tests import tiny
from tests.support.oracles import compute_kl

WINDOW = 520  # more than one chunk
WINDOW_COUNT = 2


@pytest.mark.parametrize("skip", [0, 7, 515])
def test_perplexity_and_kl_match_transformers(skip, checkpoints):
    tokens = tiny.build_tokenizer(True)(read_corpus(SAMPLE_DIRECTORY / "articles.jsonl")).input_ids
    input_ids = torch.tensor(tokens[: WINDOW_COUNT * WINDOW]).view(WINDOW_COUNT, WINDOW)
    logits = {}
    perplexities = {}
    for name in ("llama", "gptj"):
        with torch.no_grad():
            logits[name] = tiny.build_model(name)(input_ids).logits[:, skip:].double()
        loss = F.cross_entropy(logits[name][:, :-1].transpose(1, 2), input_ids[:, skip + 1 :])
        perplexities[name] = loss.exp().item()
    expected_kl = compute_kl(logits["gptj"].flatten(0, 1), logits["llama"].flatten(0, 1), causal=True)

    result = octavo.perplexity(
        checkpoints["llama"],
        "sample",
        against=checkpoints["gptj"],
        window=WINDOW,
        windows=WINDOW_COUNT,
        skip=skip,
        dtype="float32",
    )
    assert result["perplexity"] == pytest.approx(perplexities["llama"], rel=1e-4)
    assert result["perplexity_ratio"] == pytest.approx(perplexities["llama"] / perplexities["gptj"], rel=1e-4)
    assert result["kl"] == pytest.approx(expected_kl, rel=1e-4)
    assert (result["windows"], result["data"], result["template"]) == (WINDOW_COUNT, "sample", "none")


def test_tokenizer_option_applies_to_reference_model(checkpoints, tmp_path):
    tiny.build_model("llama").save_pretrained(tmp_path)
    for model in (tmp_path, octavo.load(checkpoints["llama"])):
        result = octavo.perplexity(
            model, "sample", against=tmp_path, tokenizer=checkpoints["llama"], window=16, windows=1
        )
        assert result["kl"] == pytest.approx(0, abs=1e-6)


def test_different_vocabulary_sizes_raise_input_error(checkpoints):
    reference = tiny.build_model("llama", vocab_size=2048)
    with pytest.raises(octavo.InputError, match="cannot be compared"):
        octavo.perplexity(checkpoints["llama"], "sample", against=reference, tokenizer=checkpoints["llama"], windows=1)


@pytest.mark.parametrize("options", [{"window": 1}, {"window": 2.5}, {"windows": 0}, {"skip": -1}, {"skip": 511}])
def test_invalid_option_raises_input_error(options, checkpoints):
    with pytest.raises(octavo.InputError, match=next(iter(options))):
        octavo.perplexity(checkpoints["llama"], "sample", **options)
