"""Sampling matches transformers' logits processors, and a seeded request does not depend on its batch."""

import numpy as np
import pytest
import torch
import transformers
from scipy.stats import chisquare

import octavo
from octavo.generators.generator import BatchingConfig, Generator
from octavo.generators.sampling_params import SamplingParams
from octavo.generators.search import Decoding
from octavo.ops.step import Sample
from tests import tiny
from tests.support.oracles import generate_reference_tokens

TOKENIZER = tiny.build_tokenizer(True)
PROMPTS = tiny.sample_prompts(3, 40, 63, 100, 7)
MIN_EXPECTED_COUNT = 5  # rarer tokens share one bin of the chi-square test


@pytest.fixture(scope="module")
def reference():
    return tiny.build_model("llama", initializer_range=0.2)


@pytest.fixture(scope="module")
def model(reference):
    return octavo.load(reference, tokenizer=TOKENIZER, dtype="float32")


def run_requests(model, requests, max_new_tokens, **batching):
    """Run (prompt, sampling) pairs, and return each one's outputs and the generator."""
    limits = model.limits._replace(max_model_len=256)
    decoding = Decoding(max_new_tokens, stop_ids=[0])
    generator = Generator(
        model.graph, model.cache_shape, limits, decoding, BatchingConfig(**batching), model.device, tokenizer=TOKENIZER
    )
    outputs = [[] for _ in requests]
    for key, (prompt, sampling) in enumerate(requests):
        generator.submit(key, Sample(prompt), sampling=sampling)
    for output in generator.stream([]):
        outputs[output.key].append(output)
    return outputs, generator


def get_tokens(outputs):
    return [int(output.values[0]) for output in outputs]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.3},
        {"temperature": 0.7, "top_k": 12},
        {"temperature": 1.0, "top_p": 0.6},
        {"temperature": 1.5, "top_k": 40, "top_p": 0.8, "repetition_penalty": 1.4},
    ],
    ids=str,
)
def test_token_frequencies_match_transformers(options, model, reference):
    with torch.no_grad():
        prompt = [*PROMPTS[0], *reference(torch.tensor([PROMPTS[0]])).logits[0, -1].topk(2).indices.tolist()]
        input_ids = torch.tensor([prompt])
        logits = reference(input_ids).logits[:, -1]
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(options.get("repetition_penalty", 1.0)),
            transformers.TemperatureLogitsWarper(options["temperature"]),
            transformers.TopKLogitsWarper(options.get("top_k", tiny.VOCAB_SIZE)),
            transformers.TopPLogitsWarper(options.get("top_p", 1.0)),
        ]
    )
    num_draws = 1500
    expected = processors(input_ids, logits)[0].double().softmax(0).numpy() * num_draws

    requests = [(prompt, SamplingParams(seed=seed, **options)) for seed in range(num_draws)]
    outputs, _ = run_requests(model, requests, 1, sequences=256)
    counts = np.bincount([get_tokens(output)[0] for output in outputs], minlength=tiny.VOCAB_SIZE)
    assert not counts[expected == 0].any()
    bins = np.where(expected >= MIN_EXPECTED_COUNT, np.arange(tiny.VOCAB_SIZE), tiny.VOCAB_SIZE)
    expected, counts = np.bincount(bins, expected), np.bincount(bins, counts)
    assert (expected > 0).sum() >= 5
    assert chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 0.001


def test_greedy_repetition_penalty_matches_transformers(model, reference):
    expected = [
        generate_reference_tokens(reference, prompt, max_new_tokens=30, repetition_penalty=0.5) for prompt in PROMPTS
    ]
    assert expected != [generate_reference_tokens(reference, prompt, max_new_tokens=30) for prompt in PROMPTS]
    requests = [(prompt, SamplingParams(repetition_penalty=0.5)) for prompt in PROMPTS]
    outputs, _ = run_requests(model, requests, 30, sequences=2)
    assert list(map(get_tokens, outputs)) == expected


@pytest.mark.parametrize("is_asynchronous", [False, True])
def test_seeded_request_does_not_depend_on_batching_or_preemption(is_asynchronous, model, use_padded_runner):
    params = [
        SamplingParams(temperature=1.0, seed=1),
        SamplingParams(),
        SamplingParams(temperature=0.8, top_p=0.9, repetition_penalty=1.3, seed=2),
        SamplingParams(temperature=1.2, top_k=5, repetition_penalty=0.7, seed=3, logprobs=1),
        SamplingParams(repetition_penalty=1.5),
    ]
    requests = list(zip(PROMPTS, params))
    expected = [get_tokens(run_requests(model, [request], 40)[0][0]) for request in requests]
    if is_asynchronous:
        use_padded_runner()
    outputs, generator = run_requests(model, requests, 40, cache_tokens=256, step_tokens=50)
    assert generator.scheduler.num_preemptions > 0
    assert list(map(get_tokens, outputs)) == expected


def test_requests_without_a_seed_differ(model):
    outputs, _ = run_requests(model, [(PROMPTS[0], SamplingParams(temperature=2.0))] * 2, 8)
    assert get_tokens(outputs[0]) != get_tokens(outputs[1])


def test_logprobs_match_transformers(model, reference):
    (outputs,), _ = run_requests(model, [(PROMPTS[1], SamplingParams(temperature=2.0, seed=0, logprobs=3))], 5)
    with torch.no_grad():
        logits = reference(torch.tensor([PROMPTS[1] + get_tokens(outputs)])).logits[0, len(PROMPTS[1]) - 1 :]
    for output, expected in zip(outputs, logits.log_softmax(1)):
        top = expected.topk(3)
        assert output.logprobs.logprob == pytest.approx(expected[output.values[0]].item(), abs=1e-3)
        assert list(output.logprobs.top_logprobs) == top.indices.tolist()
        assert list(output.logprobs.top_logprobs.values()) == pytest.approx(top.values.tolist(), abs=1e-3)


def test_text_ends_before_a_stop_string_that_spans_tokens(model):
    (outputs,), _ = run_requests(model, [(PROMPTS[1], SamplingParams())], 20)
    assert [output.finish_reason for output in outputs] == [None] * 19 + ["length"]
    text = "".join(output.text for output in outputs)
    boundary = len("".join(output.text for output in outputs[:10]))
    stop_string = text[boundary - 2 : boundary + 2]

    (stopped,), _ = run_requests(model, [(PROMPTS[1], SamplingParams(stop=[stop_string, "never generated"]))], 20)
    assert "".join(output.text for output in stopped) == text[: text.index(stop_string)]
    assert stopped[-1].finish_reason == "stop"
    assert len(stopped) < 20


@pytest.mark.parametrize(
    "options",
    [{"temperature": -1}, {"temperature": float("nan")}, {"top_p": 0}, {"top_p": 1.1}, {"top_k": -1}, {"stop": [""]}],
    ids=str,
)
def test_invalid_option_raises_input_error(options):
    with pytest.raises(octavo.InputError, match=next(iter(options))):
        SamplingParams(**options)


def test_beam_search_rejects_sampling():
    with pytest.raises(octavo.InputError, match="beam search"):
        Decoding(beams=2, sampling=SamplingParams(temperature=1.0))
