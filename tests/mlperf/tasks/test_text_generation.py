import json

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from octavo import InputError
from octavo.mlperf.tasks import TASKS
from octavo.mlperf.tasks.cnn_dailymail import LLAMA_TEMPLATE
from octavo.mlperf.tasks.text_generation import parse_token_ids
from tests import tiny
from tests.support import real

TOKENIZER = tiny.build_tokenizer(True)
ARTICLE = "The bridge reopened on Monday after fourteen months of repairs. " * 5
ALPACA_RECORDS = [
    {"instruction": "Name a colour.", "input": "", "output": "Blue", "text": "Name a colour. Response: Blue"},
    {"instruction": "Translate.", "input": "cat", "output": "chat", "text": "Translate. cat Response: chat"},
]


def build_metaspace_tokenizer():
    """Build a character-level tokenizer with Llama 2's BOS and space token."""
    tokens = ["<unk>", "<s>", "\u2581", "\n", *map(chr, range(33, 127))]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")


def encode_by_character(text):
    """Return valid tokens for `text` that differ from the tokenizer's own."""
    return [token for character in text for token in TOKENIZER.encode(character)]


def load_prompt_tokens(benchmark, records, tokenizer=TOKENIZER, **options):
    return [sample.tokens for sample in TASKS[benchmark].load(records, tokenizer, **options).samples]


def test_stored_tokens_of_whole_prompt_are_used():
    stored_tokens = encode_by_character(LLAMA_TEMPLATE.format(input=ARTICLE))
    record = {"instruction": {"llama": LLAMA_TEMPLATE}, "input": ARTICLE, "tok_input": stored_tokens, "output": "y"}
    assert load_prompt_tokens("llama3.1-8b", [record]) == [stored_tokens]
    assert load_prompt_tokens("llama3.1-8b", [record | {"tok_input": np.array(stored_tokens)}]) == [stored_tokens]


@pytest.mark.parametrize(
    ("stored_tokens", "columns"),
    [
        (TOKENIZER.encode(LLAMA_TEMPLATE.format(input=ARTICLE + "Another ending.")), None),
        (TOKENIZER.encode(LLAMA_TEMPLATE.format(input=ARTICLE))[:-3], None),
        (encode_by_character(LLAMA_TEMPLATE.format(input=ARTICLE)), {"input": "input"}),
        ([5, 10**12], None),
        ("[5, 6]", None),
        ([], None),
    ],
    ids=["other-article", "truncated", "column-override", "other-vocabulary", "text", "empty"],
)
def test_other_stored_tokens_are_ignored(stored_tokens, columns):
    record = {"input": ARTICLE, "tok_input": stored_tokens, "output": "y"}
    expected = TOKENIZER.encode(LLAMA_TEMPLATE.format(input=ARTICLE))
    assert load_prompt_tokens("llama3.1-8b", [record], columns=columns) == [expected]


@pytest.mark.parametrize("instruction", [{"llama": LLAMA_TEMPLATE}, LLAMA_TEMPLATE], ids=["evaluation", "calibration"])
def test_gptj_reads_llama_files_and_truncates_long_prompts(instruction):
    records = [{"instruction": instruction, "input": text, "output": "y"} for text in ("news", "news " * 2000)]
    short_tokens, long_tokens = load_prompt_tokens("gptj", records)
    assert TOKENIZER.decode(short_tokens).endswith("following news article:\n\n### Input:\nnews\n\n### Response:")
    assert len(long_tokens) == 1919


def test_alpaca_prompts_never_contain_reference():
    first_prompt, second_prompt = TOKENIZER.batch_decode(load_prompt_tokens("gptj", ALPACA_RECORDS))
    assert first_prompt.endswith("### Instruction:\nName a colour.\n\n### Input:\n\n\n### Response:")
    assert second_prompt.endswith("### Instruction:\nTranslate.\n\n### Input:\ncat\n\n### Response:")


@pytest.mark.parametrize(
    ("benchmark", "records", "message"),
    [
        ("llama3.1-8b", ALPACA_RECORDS, "row 1 .* input in the column 'instruction'"),
        ("gptj", [{"instruction": "Add.", "output": "4", "text": "Add. Response: 4"}], "rendered example"),
        ("llama2-70b", [{"context": "Bob is 4.", "question": "Age?", "response": "4"}], "column 'context'"),
        ("gptj", [{"input": "a", "output": "b"}, {"input": "a", "output": ["b"]}], "row 2 .*'output'"),
        ("llama2-70b", None, "not on the hub"),
    ],
)
def test_invalid_data_raises_input_error_on_load(benchmark, records, message):
    with pytest.raises(InputError, match=message):
        TASKS[benchmark].load(records, TOKENIZER)


def test_open_orca_prompt_has_two_bos_and_trailing_space_token():
    tokenizer = build_metaspace_tokenizer()
    prompt = "<s>[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nWhy? [/INST]"
    expected = [*tokenizer.encode(prompt), tokenizer.convert_tokens_to_ids("\u2581")]
    assert expected[:2] == [tokenizer.bos_token_id] * 2
    record = {"system_prompt": "Be brief.", "question": "Why?", "input": prompt, "output": "y"}
    assert load_prompt_tokens("llama2-70b", [record], tokenizer) == [expected]
    assert load_prompt_tokens("llama2-70b", [record], tokenizer, columns={"input": "input"}) == [expected]
    assert load_prompt_tokens("llama2-70b", [record | {"tok_input": expected[:-1]}], tokenizer) == [expected[:-1]]


@real.needs_data
def test_open_orca_template_reproduces_mlperf_prompts():
    directory = real.DATA / "openorca"
    lines = (directory / "open_orca_calibration_1000.jsonl").read_text(encoding="utf-8").strip().split("\n")
    records = [json.loads(line) for line in lines]
    task = TASKS["llama2-70b"].load(directory / "open_orca_gpt4_tokenized_llama.calibration_1000.pkl", TOKENIZER)
    assert [task.format_prompt(row) for row in task.rows] == [record["input"] for record in records]
    assert [row["tok_input"] for row in task.rows] == [record["tok_input"] for record in records]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.integers(1, 128_255), min_size=2), min_size=1), st.sampled_from(["int32", "int64"]))
def test_response_dtype_is_inferred(completions, dtype):
    responses = [np.array(tokens, dtype).tobytes() for tokens in completions]
    assert parse_token_ids(responses, None, 128_256) == completions
