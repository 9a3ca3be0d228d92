"""Response bodies."""

import pytest

from octavo.generators.logprobs import TokenLogprobs
from octavo.server.formatting import ChoiceDelta, CompletionFormatter
from tests.support.sentencepiece_tokenizer import build_sentencepiece_tokenizer


@pytest.mark.parametrize(
    ("echo", "expected_text", "expected_offsets"),
    [(True, "a b\n東 a", [0, 0, 1, 3, 4, 4, 4, 5]), (False, " b\n東 a", [0, 2, 3, 3, 3, 4])],
)
def test_text_offsets_index_the_text_of_the_choice(echo, expected_text, expected_offsets):
    """The text omits BOS and the first token's space, and one of its characters has three tokens."""
    tokenizer = build_sentencepiece_tokenizer()
    prompt = tokenizer.convert_tokens_to_ids(["<s>", "▁a"])
    output = tokenizer.convert_tokens_to_ids(["▁b", "<0x0A>", "<0xE6>", "<0x9D>", "<0xB1>", "▁a"])
    assert tokenizer.decode(prompt + output, skip_special_tokens=True).endswith(expected_text)

    formatter = CompletionFormatter("model", tokenizer, len(prompt), contexts=[[] if echo else prompt])
    offsets = []
    for token in prompt + output if echo else output:
        chunk = formatter.format_chunk(ChoiceDelta(0, tokens=[token], logprobs=[TokenLogprobs(-1.0, {})]))
        offsets += chunk["choices"][0]["logprobs"]["text_offset"]
    assert offsets == expected_offsets
