import numpy as np
import pytest
from transformers import BertConfig

from octavo.mlperf.tasks.token_classification import TokenClassificationTask
from tests import tiny


@pytest.mark.parametrize(("first_tags", "expected"), [([0, -100], {"accuracy": 100}), ([-100, -100], {})])
def test_row_without_labelled_word_is_not_scored(first_tags, expected):
    rows = [{"tokens": ["the", "bridge"], "tags": tags} for tags in (first_tags, [-1, -1])]
    task = TokenClassificationTask.load(rows, tiny.build_tokenizer(False), config=BertConfig(num_labels=2))
    responses = [np.array([[1, 0]] * len(sample.tokens), np.float32).tobytes() for sample in task.samples]
    assert task.score(responses).metrics == expected
    assert task.has_references == bool(expected)
