"""Batched teacher forcing matches transformers, and computes a shared prefix once."""

import random

import pytest
import torch

import octavo
from octavo.generators.prompt_logits import ScoredSequence, iter_prompt_logits
from tests import tiny


@pytest.fixture(scope="module")
def reference():
    return tiny.build_model("llama")


@pytest.fixture(scope="module")
def model(reference):
    return octavo.load(reference, dtype="float32")


def test_logprobs_match_transformers(model, reference):
    rng = random.Random(0)
    contexts = tiny.sample_prompts(1, 5, 64, 70, 600)
    sequences = [ScoredSequence(contexts[3], start=70), ScoredSequence(contexts[4])]
    for _ in range(36):
        context = rng.choice(contexts[:4] * 3 + contexts[4:])
        continuation = rng.choices([7, 8], k=rng.randint(1, 4))
        sequences.append(ScoredSequence(context + continuation, start=len(context)))
    with torch.no_grad():
        greedy_token = int(reference(torch.tensor([contexts[1]])).logits[0, -1].argmax())
    sequences.append(ScoredSequence([*contexts[1], greedy_token], start=5))

    results = model.compute_logprobs(sequences, num_top=2)
    for (tokens, start), result in zip(sequences, results, strict=True):
        with torch.no_grad():
            expected = reference(torch.tensor([tokens])).logits[0, start - 1 : -1].log_softmax(1)
        expected_logprobs = expected[range(len(expected)), tokens[start:]].tolist()
        assert [token.logprob for token in result.tokens] == pytest.approx(expected_logprobs, abs=1e-4)
        assert [next(iter(token.top_logprobs)) for token in result.tokens] == expected.argmax(1).tolist()
        assert result.is_greedy == (expected.argmax(1).tolist() == tokens[start:])
    assert results[-1].is_greedy


def test_shared_context_is_computed_once(model):
    step_sizes = []

    def count_tokens(batch, cache):
        step_sizes.append(len(batch.tokens))
        return model.graph(batch, cache)

    (context,) = tiny.sample_prompts(100)
    sequences = [ScoredSequence([*context, choice, 9], start=100) for choice in range(4)]
    assert len(list(iter_prompt_logits(count_tokens, model.cache_shape, sequences, model.device))) == 4
    assert step_sizes == [101, 2, 2, 2]
