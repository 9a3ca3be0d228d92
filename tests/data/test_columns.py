import pytest

from octavo import InputError
from tests.data.rows import FIELDS, format_json_lines, read_rows, write_file

ESCAPE = "\x1b[31m"


def test_empty_value_does_not_fall_back_to_another_column(caplog):
    records = [{"input": "", "output": "Blue", "text": ""}, {"input": "cat", "output": "chat", "text": "cat: chat"}]
    assert [row["input"] for row in read_rows(records, FIELDS)] == ["", "cat"]
    assert "row 1 of the in-memory data has no value in the column 'input'" in caplog.text


@pytest.mark.parametrize(
    ("records", "message"),
    [
        (
            [{"input": "a", "output": "b"}, {"text": "a b", "output": "b"}],
            "row 2 .* 'text', but earlier rows .*'input'",
        ),
        ([{"text": "a b", "output": "b"}, {"input": "a", "text": "a b", "output": "b"}], "row 2 .* earlier rows"),
        ([{"body": "a", "output": "b"}], "row 1 .* found .*'body'.* --column input=NAME"),
        ([{"input": "a", "output": " "}], "row 1 .* no value in the column 'output'"),
        ([{"input": None, "output": "b"}], "row 1 .* no value in the column 'input'"),
        ([{"input": "a", "output": "b"}, {"input": "a", "output": ["b", "c"]}], "row 2 .*'output'.* got the list"),
        ([{"input": "a", "Input": "b", "output": "c"}], "several columns named 'input'"),
        ([{"input": "a", "context": "b", "output": "c"}], "input in the column 'context', which is not read"),
        ([{"input": "", "article": "b", "output": "c"}], "input in the column 'article', which is not read"),
        ([{"input": "a", "instruction": "Translate.", "output": "c"}], "input in the column 'instruction'"),
        ([{"id": "x7", "input": "a " * 10**6 + "a", "output": "b"}], r"\(id 'x7'\).* the limit is 2,000,000"),
        ([{"input": "a \ud83d", "output": "b"}], "unpaired surrogate"),
    ],
)
def test_invalid_row_raises_input_error_with_file_row_and_field(records, message, tmp_path):
    with pytest.raises(InputError, match=message) as error:
        read_rows(write_file(tmp_path / "rows.jsonl", format_json_lines(records)), FIELDS)
    assert "rows.jsonl" in str(error.value)
    assert len(str(error.value)) < 500


def test_naming_primary_column_confirms_that_other_inputs_are_ignored():
    records = [{"input": "a", "context": "b", "output": "c"}]
    assert read_rows(records, FIELDS, {"input": "Context"}) == [{"input": "b", "output": "c"}]


def test_column_assigned_to_one_field_does_not_fill_another():
    with pytest.raises(InputError, match="no column for the field 'input'"):
        read_rows([{"text": "the reference"}], FIELDS, {"output": "text"})


def test_unknown_field_in_columns_raises_input_error():
    with pytest.raises(InputError, match="unknown field 'inputs'"):
        read_rows([{"input": "a"}], FIELDS, {"inputs": "input"})


@pytest.mark.parametrize(("value", "text"), [(1990.0, "1990"), (1990, "1990"), (8.5, "8.5"), ("1990.0", "1990.0")])
def test_numbers_are_converted_to_text(value, text):
    assert read_rows([{"input": "a", "output": value}], FIELDS)[0]["output"] == text


@pytest.mark.parametrize(("text", "warning"), [("cafe\u0301", "form NFC"), ("a\u00a0b\u00a0c", "no-break spaces")])
def test_irregular_text_is_kept_with_one_warning(text, warning, caplog):
    records = [{"input": text, "output": text}] * 2
    assert read_rows(records, FIELDS) == records
    assert caplog.text.count(warning) == 1


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("header.csv", f"{ESCAPE}body,output\na,b"),
        ("id.csv", f"id,input,output\n{ESCAPE},a,"),
        ("value.jsonl", format_json_lines([{"input": "a", "output": [ESCAPE]}])),
        ("module.pkl", f"c{ESCAPE}\nname\n."),
    ],
)
def test_error_message_escapes_control_codes(name, content, tmp_path):
    with pytest.raises(InputError, match=r"\\x1b") as error:
        read_rows(write_file(tmp_path / name, content), FIELDS)
    assert str(error.value).isprintable()
