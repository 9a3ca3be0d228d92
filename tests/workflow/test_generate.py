"""The `generate` command, and the prompt types that it accepts."""

import numpy as np
import pytest
import torch
from transformers import BatchEncoding

import octavo
from tests import tiny
from tests.support.oracles import generate_reference_tokens

FIRST = [5, 6, 7]
SECOND = [8, 9]
PADDED = {"input_ids": torch.tensor([FIRST, [0, *SECOND]]), "attention_mask": torch.tensor([[1, 1, 1], [0, 1, 1]])}
UNUSUAL_TEXTS = ["", " ", "🙂🎉👩‍👩‍👧", "東京は日本の首都です。", "مرحبا بالعالم", "\x00\x1b[31m<b>[bold]", "x" * 1500]


@pytest.fixture(scope="module")
def model(checkpoints):
    return octavo.load(checkpoints["llama"], dtype="float32")


@pytest.mark.parametrize(
    ("prompts", "token_lists"),
    [
        (np.array(FIRST), [FIRST]),
        (list(np.array(FIRST)), [FIRST]),
        (torch.tensor([FIRST, FIRST]), [FIRST, FIRST]),
        ([torch.tensor(FIRST), np.array(SECOND, np.uint16)], [FIRST, SECOND]),
        ({"input_ids": FIRST}, [FIRST]),
        ([{"input_ids": FIRST}, tuple(SECOND)], [FIRST, SECOND]),
        (BatchEncoding(PADDED), [FIRST, SECOND]),
    ],
)
def test_prompt_type_generates_same_tokens_as_transformers(prompts, token_lists, model):
    reference = tiny.build_model("llama")
    expected = [generate_reference_tokens(reference, tokens, max_new_tokens=3) for tokens in token_lists]
    outputs = octavo.generate(model, prompts, max_new_tokens=3)["outputs"]
    assert [output["tokens"] for output in outputs] == expected


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ([], "prompts is empty"),
        ([[]], "no tokens"),
        (None, "got NoneType"),
        (b"text", "got bytes"),
        (np.array([1.5]), "contains a float"),
        ([True], "contains a bool"),
        ([5, "text"], "contains a str"),
        (torch.ones(1, 1, 2, dtype=torch.int64), "contains a list"),
        ([-1], "outside the model's vocabulary"),
        ([{"role": "user", "content": "text"}], "has no chat template"),
        ([{"prompt": "text"}], "dictionary with the keys"),
        ({"input_ids": FIRST, "position_ids": FIRST}, "position_ids"),
        ({"input_ids": FIRST, "attention_mask": [1]}, "same shape"),
        pytest.param("a " * 10**7, "2,000,000", id="too many characters"),
        pytest.param("a " * 5000, "context length", id="too many tokens"),
    ],
)
def test_invalid_prompt_raises_input_error(prompts, message, model):
    with pytest.raises(octavo.InputError, match=message):
        octavo.generate(model, prompts)


@pytest.mark.parametrize(
    "options", [{"max_new_tokens": 10**12}, {"max_new_tokens": -1}, {"length_penalty": float("nan")}, {"sequences": 0}]
)
def test_invalid_option_raises_input_error(options, model):
    with pytest.raises(octavo.InputError, match=next(iter(options))):
        octavo.generate(model, "The", **options)


def test_unusual_text_is_completed(artifacts):
    outputs = octavo.generate(artifacts["llama"], UNUSUAL_TEXTS, max_new_tokens=3, min_new_tokens=3)["outputs"]
    assert [len(output["tokens"]) for output in outputs] == [3] * len(UNUSUAL_TEXTS)


def test_encoder_raises_input_error(checkpoints):
    with pytest.raises(octavo.InputError, match="is an encoder"):
        octavo.generate(checkpoints["bert"], "The")
