"""Rows with messages, a prompt or token ids, in evaluation, calibration and perplexity."""

import copy

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import octavo
from octavo.mlperf.tasks.custom import CustomTask
from octavo.workflow.common.calibration_data import load_calibration_samples, load_token_windows, select_task
from tests import tiny
from tests.support.oracles import generate_reference_tokens

CHAT_TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.type }}]{% endfor %}"
    "{% for message in messages %}"
    "{% if message.role == 'tool' %}{{ raise_exception('no tool results') }}{% endif %}"
    "{{ message.role }}: {{ message.content }}<end>"
    "{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
QUESTION = {"role": "user", "content": "Why?"}
ANSWER = {"role": "assistant", "content": "Snow."}
PROMPT = "user: Why?<end>assistant:"
CONVERSATION = "user: Why?<end>assistant: Snow.<end>"


@pytest.fixture(scope="module")
def tokenizer():
    chat_tokenizer = copy.deepcopy(tiny.build_tokenizer(True))
    chat_tokenizer.chat_template = CHAT_TEMPLATE
    return chat_tokenizer


@pytest.fixture(scope="module")
def model(checkpoints, tokenizer):
    return octavo.load(checkpoints["llama"], tokenizer=tokenizer, dtype="float32")


def score_predictions(task, predictions):
    return task.score([np.array(task.tokenizer(text).input_ids, np.int32).tobytes() for text in predictions], "int32")


@pytest.mark.parametrize(
    ("row", "prompt", "reference", "template"),
    [
        ({"messages": [QUESTION]}, PROMPT, None, "chat"),
        ({"messages": [QUESTION, ANSWER], "prompt": "Why?"}, PROMPT, "Snow.", "chat"),
        ({"Messages": [QUESTION, ANSWER], "output": "Ice."}, PROMPT, "Ice.", "chat"),
        ({"prompt": [QUESTION], "completion": [ANSWER]}, PROMPT, "Snow.", "chat"),
        ({"messages": [{"role": "User", "content": [{"type": "text", "text": "Why?"}]}]}, PROMPT, None, "chat"),
        ({"messages": [QUESTION], "tools": [{"type": "function"}]}, f"[function]{PROMPT}", None, "chat"),
        ({"prompt": " Why {0}? ", "question": "Why", "answer": 7}, " Why {0}? ", "7", "none"),
    ],
)
def test_row_selects_custom_task_and_is_used_as_given(row, prompt, reference, template, model, tokenizer):
    task = select_task(model, None, [row]).load([row], tokenizer)
    assert task.samples[0].tokens == tokenizer(prompt).input_ids
    assert (task.rows[0]["output"], task.template) == (reference, template)


def test_parquet_rows_may_differ_in_input_column(tokenizer, tmp_path):
    columns = {
        "messages": [[QUESTION], None, None],
        "prompt": [None, "a", None],
        "input_ids": [None, None, [0, 7, 8]],
        "attention_mask": [None, None, [0, 1, 1]],
    }
    parquet.write_table(pa.table(columns), tmp_path / "rows.parquet")
    samples = CustomTask.load(tmp_path / "rows.parquet", tokenizer).samples
    assert [sample.tokens for sample in samples] == [*tokenizer([PROMPT, "a"]).input_ids, [7, 8]]


def test_calibration_and_perplexity_read_whole_conversations(model, tokenizer):
    rows = [{"messages": [QUESTION, ANSWER]}, {"input_ids": [7, 8, 9]}]
    expected = [tokenizer(CONVERSATION).input_ids, [7, 8, 9]]
    sample_set = load_calibration_samples(model, iter(rows))
    assert ([sample.tokens for sample in sample_set.samples], sample_set.template) == (expected, "chat")
    tokens = expected[0] + expected[1]
    assert load_token_windows(model, iter(rows), window=len(tokens)) == ([tokens], "in-memory data", "chat")


def test_scores_average_rows_with_references(tokenizer):
    rows = [{"prompt": "a", "output": "3.5"}, {"prompt": "b", "output": "red apple pie"}, {"prompt": "c"}]
    scores = score_predictions(CustomTask.load(rows, tokenizer), [" 3.5\n", "red", ""])
    assert scores.per_sample["exact_match"] == [100, 0, 0]
    assert (scores.metrics["exact_match"], scores.metrics["rouge1"]) == (50, 75)


def test_rows_without_references_have_no_quality_metric(tokenizer):
    task = CustomTask.load([{"prompt": "a"}], tokenizer)
    scores = score_predictions(task, ["snow"])
    assert not task.has_references
    assert scores.predictions == ["snow"]
    assert not {"exact_match", "rouge1"} & scores.metrics.keys()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": '[{"role": "user", "content": "a"}]'}, "CSV or Excel cell cannot hold a list"),
        ({"messages": []}, "expected a list of messages"),
        ({"messages": [QUESTION, {"role": "robot", "content": "a"}]}, r"messages\[1\]: the role 'robot' is unknown"),
        ({"messages": [{"from": "human", "value": "a"}]}, "expected an object with `role` and `content`"),
        ({"messages": [{"role": "user"}]}, "has no `content`"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "only content parts of the type 'text'"),
        ({"messages": [ANSWER]}, "answers no other role's message"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "rejects the messages: no tool results"),
        ({"input_ids": [1, 2.5]}, "contains 2.5"),
        ({"input_ids": [1, 2], "attention_mask": [1]}, "different lengths"),
        ({"prompt": "Summarize.", "article": "Snow."}, "'article', which is not read"),
    ],
)
def test_invalid_row_raises_input_error_with_location(row, message, tokenizer):
    with pytest.raises(octavo.InputError, match=f"row 2 .*{message}"):
        _ = CustomTask.load([{"prompt": "a"}, row], tokenizer).samples


def test_messages_without_chat_template_raise_input_error():
    with pytest.raises(octavo.InputError, match="has no chat template"):
        _ = CustomTask.load([{"messages": [QUESTION]}], tiny.build_tokenizer(True)).samples


def test_loadgen_exact_match_is_100_on_transformers_outputs(model, tokenizer, tmp_path):
    tokens = generate_reference_tokens(tiny.build_model("llama"), tokenizer(PROMPT).input_ids, max_new_tokens=6)
    rows = [{"messages": [QUESTION, {"role": "assistant", "content": tokenizer.decode(tokens)}]}]
    result = octavo.loadgen(model, out=tmp_path / "run", data=rows, benchmark="custom", max_new_tokens=6)
    assert (result["exact_match"], result["template"]) == (100, "chat")
    assert octavo.score(tmp_path / "run", benchmark="custom", tokenizer=tokenizer, data=rows)["exact_match"] == 100
