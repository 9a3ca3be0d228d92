"""Every format yields the same rows, and an invalid file raises an `InputError` that names the cause."""

import bz2
import contextlib
import gzip
import json
import lzma
import pickle

import datasets
import pandas as pd
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo import InputError
from octavo.data import Field
from tests.data.rows import FIELDS, ROWS, format_json_lines, format_table, read_rows, seeded, write_file

JSON_LINES = format_json_lines(ROWS).encode()
PICKLED_FRAME = pickle.dumps(pd.DataFrame(ROWS, columns=pd.Index(FIELDS, dtype=object), dtype=object))
FILES = {
    "plain.json": json.dumps(ROWS),
    "wrapped.JSON": json.dumps({"data": ROWS}, ensure_ascii=False).encode("utf-16"),
    "blank_lines.jsonl": "\r\n\r\n".join(map(json.dumps, ROWS)).encode("utf-8-sig"),
    "excel.csv": format_table(ROWS, ";", (" Article", "OUTPUT")).encode("utf-8-sig"),
    "titled.csv": f"Export, March\r\n,\r\n{format_table(ROWS)},\r\n",
    "unicode.tsv": format_table(ROWS, "\t").encode("utf-16"),
    "columns.parquet": pd.DataFrame(ROWS).to_parquet(),
    "frame.pkl": PICKLED_FRAME,
    "frame.pkl.gz": gzip.compress(PICKLED_FRAME),
    "rows.jsonl.gz": gzip.compress(JSON_LINES),
    "c4.json.gz": gzip.compress(JSON_LINES),
    "rows.jsonl.zst": pyarrow.compress(JSON_LINES, "zstd", asbytes=True),
    "array.json.xz": lzma.compress(json.dumps(ROWS).encode()),
    "table.CSV.BZ2": bz2.compress(format_table(ROWS).encode("utf-16")),
}

QUESTION_FIELDS = {"context": Field(("context",)), "question": Field(("question",), required=False)}
LINES = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n\ufeff")).filter(str.strip)
JSON_KEYS = st.sampled_from(["data", "paragraphs", "context", "qas"]) | st.text(max_size=3)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 200) | st.floats() | JSON_KEYS,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(JSON_KEYS, children, max_size=4),
)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("readers")


@pytest.mark.parametrize("name", FILES)
def test_every_format_yields_same_rows(name, tmp_path):
    assert read_rows(write_file(tmp_path / name, FILES[name]), FIELDS) == ROWS


def test_in_memory_sources_yield_same_rows():
    renamed = datasets.Dataset.from_list(ROWS).rename_column("input", "Body")
    assert read_rows(renamed, FIELDS, {"input": "Body"}, limit=1) == ROWS[:1]
    assert read_rows(pd.DataFrame(ROWS), FIELDS) == ROWS
    assert read_rows(iter(ROWS), FIELDS) == ROWS
    assert read_rows(["a", " ", "b"], {"input": FIELDS["input"]}) == [{"input": "a"}, {"input": "b"}]


@pytest.mark.parametrize(("data", "message"), [({"input": ["a"]}, "mapping with the keys"), (7, "got int")])
def test_invalid_in_memory_source_raises_input_error(data, message):
    with pytest.raises(InputError, match=message):
        read_rows(data, FIELDS)


def test_save_to_disk_output_is_read_and_splits_are_not_mixed(tmp_path):
    dataset = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(train=dataset.select([1]), test=dataset).save_to_disk(tmp_path / "splits")
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / "single")
    assert read_rows(tmp_path / "splits" / "test", FIELDS) == ROWS
    assert read_rows(tmp_path / "single", FIELDS) == ROWS
    with pytest.raises(InputError, match=r"has the splits \['train', 'test'\]"):
        read_rows(tmp_path / "splits", FIELDS)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.json", "[]", "is empty"),
        ("empty.csv", "", "is empty"),
        ("truncated.json", '[{"input": "a"', "not valid JSON"),
        ("truncated.jsonl", '{"input": "a", "output": "b"}\n{"inp', "line 2"),
        ("truncated.jsonl.gz", gzip.compress(JSON_LINES)[:-12], "cannot read"),
        ("uncompressed.jsonl.gz", JSON_LINES, "cannot read"),
        ("corrupt.jsonl.zst", JSON_LINES, "cannot read"),
        ("nested.json", "[" * 10**6, "nested too deeply"),
        ("long_integer.json", "[" + "9" * 10**6 + "]", "not valid JSON"),
        ("latin.csv", "input,output\ncafé,b".encode("latin-1"), "save it as UTF-8"),
        ("numbers.json", "[1, 2]", "row 1 .* expected records or strings"),
        ("squad.json", '{"data": [{"paragraphs": [{"context": "a"}]}]}', "article 1 .* SQuAD's layout"),
        ("corrupt.parquet", "PAR1", "cannot read"),
        ("corrupt.xlsx", "", "as an Excel workbook"),
        ("list.pkl", pickle.dumps(["a"]), "holds a list"),
        ("sheet.ods", "", "unsupported suffix"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_invalid_file_raises_input_error_with_cause(name, content, message, tmp_path):
    with pytest.raises(InputError, match=message) as error:
        read_rows(write_file(tmp_path / name, content), FIELDS)
    assert name in str(error.value)


@pytest.mark.parametrize("suffix", ["json", "csv", "pkl"])
def test_oversized_file_is_rejected_before_it_is_read(suffix, tmp_path):
    with (tmp_path / f"sparse.{suffix}").open("w") as file:
        file.truncate(3 * 10**9)
    with pytest.raises(InputError, match="2,000 MB"):
        read_rows(tmp_path / f"sparse.{suffix}", FIELDS)


def test_json_lines_are_read_only_as_far_as_needed(tmp_path):
    with (tmp_path / "sparse.jsonl").open("wb") as file:
        file.write(JSON_LINES)
        file.truncate(10**11)
    assert read_rows(tmp_path / "sparse.jsonl", FIELDS, limit=2) == ROWS
    with pytest.raises(InputError, match=r"line 3 of .* exceeds the limit"):
        read_rows(tmp_path / "sparse.jsonl", FIELDS)


def test_pickle_cannot_call_functions_outside_allowlist(tmp_path):
    class CreatesFile:
        def __reduce__(self):
            return (tmp_path / "created").touch, ()

    with pytest.raises(InputError, match="not in the allowlist"):
        read_rows(write_file(tmp_path / "data.pkl", pickle.dumps(CreatesFile())), FIELDS)
    assert not (tmp_path / "created").exists()


@seeded
@given(st.integers(0, len(PICKLED_FRAME) - 1))
def test_truncated_pickle_raises_input_error(directory, length):
    with pytest.raises(InputError, match=r"truncated\.pkl"):
        read_rows(write_file(directory / "truncated.pkl", PICKLED_FRAME[:length]), FIELDS)


@seeded
@given(
    pairs=st.lists(st.tuples(LINES, LINES), min_size=1, max_size=4),
    change_case=st.sampled_from([str, str.upper, str.title]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
def test_json_lines_and_squad_layout_round_trip(directory, pairs, change_case, newline, encoding):
    records = [{change_case("context"): context, change_case("question"): question} for context, question in pairs]
    lines = ["", *(json.dumps(record, ensure_ascii=False) for record in records), " "]
    paragraphs = [{"context": context, "qas": [{"question": question}]} for context, question in pairs]
    contents = {"rows.jsonl": newline.join(lines), "squad.json": json.dumps({"data": [{"paragraphs": paragraphs}]})}
    for name, content in contents.items():
        rows = read_rows(write_file(directory / name, content.encode(encoding)), QUESTION_FIELDS)
        assert [(row["context"], row["question"]) for row in rows] == pairs


@seeded
@given(JSON_VALUES, st.sampled_from(["json", "jsonl", "csv"]))
def test_arbitrary_json_yields_rows_or_input_error(directory, content, suffix):
    with contextlib.suppress(InputError):
        rows = read_rows(write_file(directory / f"arbitrary.{suffix}", json.dumps(content)), QUESTION_FIELDS)
        assert rows
        assert all(isinstance(row["context"], str) for row in rows)
