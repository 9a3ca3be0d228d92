"""Generated tokens match transformers', and do not depend on how requests are batched."""

import random

import pytest
import torch

import octavo
from octavo.data import SAMPLE_DIRECTORY, read_corpus
from octavo.generators.generator import BatchingConfig
from octavo.generators.search import Decoding
from octavo.ops.step import Sample
from tests import tiny
from tests.support.oracles import generate_reference_tokens

TOKENIZER = tiny.build_tokenizer(True)
CORPUS = read_corpus(SAMPLE_DIRECTORY / "articles.jsonl")
CORPUS_TOKENS = TOKENIZER(CORPUS).input_ids
PROMPT_LENGTHS = (1, 3, 9, 20, 55, 61, 63, 64, 65, 127, 150)  # before, on and after a page boundary
PROMPTS = [CORPUS_TOKENS[index * 211 :][:length] for index, length in enumerate(PROMPT_LENGTHS)]
EOS = 0
COMMA = TOKENIZER(",").input_ids[0]


@pytest.fixture(scope="module")
def reference():
    """A GPT-J that is partly trained to complete a sentence and stop."""
    sentences = TOKENIZER(CORPUS.split(".")).input_ids
    pairs = [([], tokens[:30]) for tokens in sentences if tokens]
    return tiny.train_decoder(tiny.build_model("gptj"), pairs, 120, 16)


@pytest.fixture(scope="module")
def model(reference):
    return octavo.load(reference, tokenizer=TOKENIZER, dtype="float32")


@pytest.fixture(scope="module")
def artifact(model, tmp_path_factory):
    return octavo.calibrate(model, tmp_path_factory.mktemp("gptj"), calibration="sample", recipe="static")["artifact"]


def generate_tokens(model, prompts=PROMPTS, **options):
    return [output["tokens"] for output in model.generate(prompts, **options)["outputs"]]


def collect_tokens(outputs, key):
    return [token for output in outputs if output.key == key for token in output.values.tolist()]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"min_new_tokens": 12},
        {"stop_ids": [EOS, COMMA]},
        {"beams": 4},
        {"beams": 4, "early_stopping": True, "min_new_tokens": 12},
        {"beams": 4, "early_stopping": "never"},
        {"beams": 3, "length_penalty": 2.0, "stop_ids": [EOS, COMMA]},
        {"beams": 2, "length_penalty": -0.5},
    ],
    ids=str,
)
def test_tokens_match_transformers(options, model, reference):
    expected = [generate_reference_tokens(reference, prompt, max_new_tokens=24, **options) for prompt in PROMPTS]
    assert any(tokens[-1] == EOS and len(tokens) < 24 for tokens in expected), "no request stops early"
    assert generate_tokens(model, max_new_tokens=24, **options) == expected


@pytest.mark.parametrize("beams", [1, 4])
def test_grouped_query_attention_tokens_match_transformers(beams):
    reference = tiny.build_model("llama")
    model = octavo.load(reference, tokenizer=TOKENIZER, dtype="float32")
    expected = [generate_reference_tokens(reference, prompt, beams, max_new_tokens=8) for prompt in PROMPTS]
    assert generate_tokens(model, beams=beams, max_new_tokens=8) == expected


@pytest.mark.parametrize("beams", [1, 4])
def test_float_tokens_do_not_depend_on_batching(beams, model):
    options = {"beams": beams, "max_new_tokens": 20, "min_new_tokens": 15}
    expected = [generate_tokens(model, [prompt], **options)[0] for prompt in PROMPTS]
    order = random.Random(0).sample(range(len(PROMPTS)), len(PROMPTS))
    shuffled_prompts = [PROMPTS[index] for index in order]
    assert generate_tokens(model, shuffled_prompts, **options) == [expected[index] for index in order]
    for batching in ({"cache": "preallocated"}, {"step_tokens": 23}, {"cache_tokens": 256}, {"sequences": 2}):
        assert generate_tokens(model, **options, **batching) == expected, batching


@pytest.mark.parametrize("beams", [1, 4])
@pytest.mark.slow
def test_int8_tokens_do_not_depend_on_batching_on_the_cpu(beams, artifacts):
    """A random model has near ties at most steps, so a 1-LSB difference would change a token."""
    model = octavo.load(artifacts["llama"], device="cpu")
    options = {"beams": beams, "max_new_tokens": 24}
    expected = generate_tokens(model, **options)
    for batching in ({"step_tokens": 23}, {"sequences": 1}, {"cache_tokens": 256}):
        assert generate_tokens(model, **options, **batching) == expected, batching


@pytest.mark.parametrize("beams", [1, 4])
@pytest.mark.parametrize("batching", [{}, {"step_tokens": 23}, {"cache_tokens": 256}, {"sequences": 3}], ids=str)
def test_padded_asynchronous_steps_match_eager_steps(batching, beams, model, use_padded_runner):
    expected = generate_tokens(model, beams=beams, max_new_tokens=20)
    use_padded_runner()
    assert generate_tokens(model, beams=beams, max_new_tokens=20, **batching) == expected


@pytest.mark.parametrize("is_asynchronous", [False, True])
@pytest.mark.slow
def test_preemption_changes_no_token(is_asynchronous, model, use_padded_runner):
    expected = generate_tokens(model, max_new_tokens=80, stop_ids=[])
    if is_asynchronous:
        use_padded_runner()
    generator = model.generator(Decoding(max_new_tokens=80), BatchingConfig(cache_tokens=448))
    outputs = list(generator.stream([Sample(prompt) for prompt in PROMPTS]))
    assert generator.scheduler.num_preemptions > 0
    assert [collect_tokens(outputs, key) for key in range(len(PROMPTS))] == expected


@pytest.mark.parametrize("beams", [1, 4])
@pytest.mark.parametrize(
    ("kv_format", "dtype"), [("int8", torch.int8), ("fp8", torch.float8_e4m3fn), ("float", torch.float32)]
)
def test_paged_and_preallocated_caches_give_the_same_tokens(kv_format, dtype, beams, artifact):
    model = octavo.load(artifact, kv_format=kv_format, dtype="float32")
    assert model.cache_shape.dtype == dtype
    paged_tokens = generate_tokens(model, beams=beams, max_new_tokens=6)
    assert generate_tokens(model, beams=beams, max_new_tokens=6, cache="preallocated") == paged_tokens


@pytest.mark.parametrize("kv_format", ["int8", "fp8", "float"])
def test_quantized_greedy_tokens_are_near_the_float_argmax(kv_format, artifact, reference):
    """Quantization may only swap tokens whose float log-probabilities are nearly tied."""
    model = octavo.load(artifact, kv_format=kv_format, dtype="float32")
    for prompt, tokens in zip(PROMPTS, generate_tokens(model, max_new_tokens=12)):
        with torch.no_grad():
            logits = reference(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        gaps = logits.amax(1) - logits[range(len(tokens)), tokens]
        assert gaps.max() < 0.1


def test_cancelled_request_frees_its_pages_and_outputs_nothing(model):
    generator = model.generator(Decoding(max_new_tokens=10), BatchingConfig(sequences=2))
    num_pages = len(generator.scheduler.free_pages)
    for key, prompt in zip(("cancelled", "kept", "queued"), PROMPTS[3:]):
        generator.submit(key, Sample(prompt))
    early_outputs = [output for _ in range(3) for output in generator.step()]
    assert {output.key for output in early_outputs} == {"cancelled", "kept"}
    assert not any(output.finished for output in early_outputs)

    generator.cancel("cancelled")
    generator.cancel("queued")
    late_outputs = list(generator.stream([]))
    assert {output.key for output in late_outputs} == {"kept"}
    (expected,) = generate_tokens(model, [PROMPTS[4]], max_new_tokens=10, stop_ids=[])
    assert collect_tokens(early_outputs + late_outputs, "kept") == expected
    assert len(generator.scheduler.free_pages) == num_pages


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (PROMPTS[-1], "cache holds 128"),
        ([1] * 2048, r"context length \(2048\)"),
        ([], "no tokens"),
        ([5000], "token id 5000"),
        ([1.5], "integers"),
    ],
)
def test_invalid_request_raises_input_error_and_disturbs_no_other(prompt, message, model):
    generator = model.generator(Decoding(max_new_tokens=5), BatchingConfig(cache_tokens=128))
    generator.submit("valid", Sample(PROMPTS[4]))
    with pytest.raises(octavo.InputError, match=message):
        generator.submit("invalid", Sample(prompt))
    (expected,) = generate_tokens(model, [PROMPTS[4]], max_new_tokens=5, stop_ids=[])
    assert collect_tokens(generator.stream([]), "valid") == expected


@pytest.mark.parametrize(
    "options",
    [{"length_penalty": float("nan")}, {"min_new_tokens": -1}, {"max_new_tokens": float("inf")}, {"beams": 2.5}],
    ids=str,
)
def test_invalid_number_raises_input_error(options):
    with pytest.raises(octavo.InputError, match=next(iter(options))):
        Decoding(**options)
