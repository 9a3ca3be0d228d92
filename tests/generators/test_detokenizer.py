"""Prompt text plus output text equals the decoded token sequence."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo.generators.detokenizer import IncrementalDetokenizer
from tests import tiny
from tests.support.sentencepiece_tokenizer import build_sentencepiece_tokenizer

TOKENIZERS = {"byte-level": tiny.build_tokenizer(True), "sentencepiece": build_sentencepiece_tokenizer()}
SPECIAL_TOKEN = 0
PADDING_TOKEN = 5000


@pytest.mark.parametrize("name", TOKENIZERS)
@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    prompt=st.sampled_from(["", "a", "b a", "東京 a", "a "]),
    continuation=st.text("ab. 東🙂é", max_size=8),
    inserted_tokens=st.lists(st.tuples(st.integers(0, 12), st.sampled_from([SPECIAL_TOKEN, PADDING_TOKEN, 1, 200]))),
    num_dropped_tokens=st.integers(0, 2),
    chunk_size=st.integers(1, 4),
)
def test_output_text_continues_prompt_text(name, prompt, continuation, inserted_tokens, num_dropped_tokens, chunk_size):
    tokenizer = TOKENIZERS[name]
    prompt_tokens = [*tokenizer(prompt).input_ids, SPECIAL_TOKEN]
    tokens = tokenizer(continuation).input_ids
    for index, token in inserted_tokens:
        tokens.insert(index, token)
    tokens = tokens[: len(tokens) - num_dropped_tokens]

    detokenizer = IncrementalDetokenizer(tokenizer, prompt_tokens)
    text = tokenizer.decode(prompt_tokens, skip_special_tokens=True)
    for start in range(0, len(tokens), chunk_size):
        text += detokenizer.push(tokens[start : start + chunk_size], finished=start + chunk_size >= len(tokens))
    assert text == tokenizer.decode(prompt_tokens + tokens, skip_special_tokens=True)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_text_is_streamed_as_soon_as_it_is_complete(name):
    tokenizer = TOKENIZERS[name]
    prompt_tokens = tokenizer("b").input_ids
    detokenizer = IncrementalDetokenizer(tokenizer, prompt_tokens)
    tokens = tokenizer("b a🙂.").input_ids[len(prompt_tokens) :]
    pieces = [detokenizer.push([token], finished=False) for token in tokens]
    assert pieces[0] == " a"
    assert "".join(pieces) == " a🙂."
