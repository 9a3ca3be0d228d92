"""Columns, labels and accuracy of the classification tasks."""

import numpy as np
import pytest
from transformers import BertConfig

from octavo import InputError
from octavo.mlperf.tasks import TASKS
from tests import tiny

SENTIMENTS = {0: "negative", 1: "neutral", 2: "positive"}
TAGS = {0: "O", 1: "B-LOC"}


def load_task(name, rows, **config):
    return TASKS[name].load(rows, tiny.build_tokenizer(False), config=BertConfig(**config))


def score_logits(task, logits):
    return task.score([np.array(values, np.float32).tobytes() for values in logits])


@pytest.mark.parametrize(
    "columns", [("text", "text_pair"), ("query", "text"), ("question", "sentence"), ("premise", "hypothesis")]
)
def test_pair_columns_are_ordered_by_name(columns):
    first, second = columns
    task = load_task("sequence-classification", [{second: "the water", first: "river"}])
    expected = tiny.build_tokenizer(False)("river", "the water")
    assert task.samples == [(expected.input_ids, expected.token_type_ids.index(1))]


def test_accuracy_accepts_names_and_indices_and_skips_unlabelled_rows():
    rows = [{"text": "a", "label": label} for label in ("Positive", 0, "1E+00", -1, None)]
    scores = score_logits(
        load_task("sequence-classification", rows, id2label=SENTIMENTS), [[0, 0, 1]] * 2 + [[0, 1, 0]] * 3
    )
    assert scores.metrics == {"accuracy": pytest.approx(200 / 3, abs=1e-3)}
    assert scores.per_sample == {"accuracy": [100, 0, 100, 0, 0]}
    assert scores.warnings == ("only 3 of the 5 rows have a reference to score",)


@pytest.mark.parametrize(("labels", "expected"), [((True, 1.0), {"accuracy": 50}), ((1, 3.5), {}), ((None, None), {})])
def test_one_logit_is_scored_only_against_binary_labels(labels, expected):
    task = load_task("sequence-classification", [{"text": "a", "label": label} for label in labels], num_labels=1)
    assert score_logits(task, [[2.0], [-2.0]]).metrics == expected
    assert task.has_references == bool(expected)


def test_multi_label_row_matches_only_with_all_labels():
    rows = [{"text": "a", "labels": labels} for labels in ([1, 0, 1], ["positive", "negative"], ["positive"])]
    task = load_task("sequence-classification", rows, id2label=SENTIMENTS, problem_type="multi_label_classification")
    assert score_logits(task, [[1, -1, 1]] * 3).per_sample == {"accuracy": [100, 100, 0]}


@pytest.mark.parametrize(
    "row",
    [
        {"tokens": ["the", "zzz", "of"], "ner_tags": [0, 1, 1], "text": "the zzz of"},
        {"text": "the zzz of", "tags": "O B-LOC B-LOC"},
    ],
)
def test_word_has_label_of_its_first_token(row):
    task = load_task("token-classification", [row], id2label=TAGS)
    token_labels = [1, 0, 1, 0, 0, 0, 1]  # [CLS] the z ##z ##z of [SEP]
    scores = score_logits(task, [np.eye(2)[token_labels]])
    assert scores.predictions == ["O B-LOC O"]
    assert scores.metrics == {"accuracy": pytest.approx(200 / 3, abs=1e-3)}


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("sequence-classification", {"text": "a", "label": "happy"}, "row 1 .* 'happy' is neither"),
        ("sequence-classification", {"text": "a", "label": 2}, "row 1 .* an index below 2"),
        ("sequence-classification", {"query": "a", "passage": "b", "context": "c"}, "'context', which is not read"),
        ("token-classification", {"tokens": ["a", "b"], "tags": ["O"]}, r"row 1 .* labels \(1\) .* words \(2\)"),
        ("token-classification", {"tokens": "['a', 'b']"}, "cell cannot hold a list"),
    ],
)
def test_invalid_row_raises_input_error(name, row, message):
    with pytest.raises(InputError, match=message):
        load_task(name, [row], id2label=TAGS)
