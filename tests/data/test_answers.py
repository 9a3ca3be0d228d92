import numpy as np
import pytest

from octavo import InputError
from octavo.data.answers import align_numeric_answer, parse_answers


@pytest.mark.parametrize(
    "value",
    [
        [{"text": "pier", "answer_start": 0}, {"text": "1990", "answer_start": 9}],
        {"text": ["pier", "1990"], "answer_start": [0, 9]},
        np.array(["pier", "1990"]),
        ["pier", 1990.0],
    ],
)
def test_every_answer_layout_yields_same_list(value):
    assert parse_answers(value) == ["pier", "1990"]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([], "no answer"),
        ({"text": []}, "no answer"),
        ([{"answer_start": 3}], "has no text"),
        ([""], "has no text"),
        ([["pier"]], "expected text"),
        ("['pier']", "serialized as text"),
    ],
)
def test_invalid_answers_raise_input_error(value, message):
    with pytest.raises(InputError, match=message):
        parse_answers(value)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [("1990.0", "1990"), ("8.5", "8.50"), ("1.2E+03", "1,200"), ("1 200", "1,200"), ("3", "3"), ("7", "7"), ("x", "x")],
)
def test_numeric_answer_takes_spelling_of_context(answer, expected):
    assert align_numeric_answer(answer, "In 1990, 1,200 people paid 8.50 for version 3.0 in 3 shops.") == expected
