from pathlib import Path

import pandas as pd
import pytest

from octavo import InputError
from octavo.data import SAMPLE_DIRECTORY, describe_data, read_corpus, resolve_source
from tests.data.rows import FIELDS, ROWS, format_json_lines, read_rows, write_file


@pytest.mark.parametrize("name", ["data[1].parquet", "data*.parquet", "data?.parquet"])
def test_glob_characters_in_existing_file_name_are_literal(name, tmp_path):
    pd.DataFrame(ROWS[:1]).to_parquet(tmp_path / "data1.parquet")
    write_file(tmp_path / name, pd.DataFrame(ROWS[1:]).to_parquet())
    assert read_rows(tmp_path / name, FIELDS) == ROWS[1:]


@pytest.mark.parametrize("pattern", ["", "part-*.jsonl"])
def test_shards_are_read_in_natural_order(pattern, tmp_path):
    directory = tmp_path / "export [2]"
    write_file(directory / "part-2.jsonl", format_json_lines(ROWS[:1]))
    write_file(directory / "part-10.jsonl", format_json_lines(ROWS[1:]))
    write_file(directory / "README.md", "About this dataset")
    write_file(directory / "._part-2.jsonl", "resource fork")
    assert read_rows(directory / pattern, FIELDS) == ROWS


@pytest.mark.parametrize(
    ("names", "source", "message"),
    [
        (["train-0.jsonl", "test-0.jsonl"], "", r"splits \['test', 'train'\]"),
        (["a.jsonl", "a.csv"], "", "several formats"),
        (["a.png"], "", "no data files"),
        (["a.jsonl"], "b*.jsonl", "does not exist"),
        (["data1.jsonl"], "data[1].jsonl", "does not exist"),
    ],
)
def test_ambiguous_or_missing_shards_raise_input_error(names, source, message, tmp_path):
    for name in names:
        write_file(tmp_path / name, format_json_lines(ROWS))
    with pytest.raises(InputError, match=message):
        read_rows(tmp_path / source, FIELDS)


def test_missing_relative_file_is_not_treated_as_hub_dataset():
    with pytest.raises(InputError, match="does not exist"):
        read_rows("private/notes.jsonl.gz", FIELDS)


@pytest.mark.parametrize(
    ("source", "label"),
    [
        ("/home/user/data/eval.json", "eval.json"),
        ("../private/shards/*.parquet", "*.parquet"),
        ("private/eval.json", "eval.json"),
        ("rajpurkar/squad::validation", "rajpurkar/squad::validation"),
        (resolve_source("sample", "articles.jsonl"), "sample"),
        (ROWS, "in-memory data"),
    ],
)
def test_data_label_has_no_directory(source, label):
    assert describe_data(source) == label


def test_only_the_string_sample_selects_bundled_file():
    assert resolve_source("sample", "articles.jsonl") == SAMPLE_DIRECTORY / "articles.jsonl"
    assert resolve_source(Path("sample"), "articles.jsonl") == Path("sample")


def test_corpus_joins_text_files_and_rows_with_blank_lines(tmp_path):
    write_file(tmp_path / "1.txt", "first\r\n\r\nfile\r\n")
    write_file(tmp_path / "2.txt", "second")
    assert read_corpus(tmp_path) == "first\n\nfile\n\nsecond"
    assert read_corpus([{"text": "first"}, {"text": "second"}], max_characters=10) == "first\n\nsec"


def test_oversized_corpus_raises_input_error_unless_prefix_is_requested(tmp_path):
    with (tmp_path / "sparse.txt").open("w") as file:
        file.write("start")
        file.truncate(3 * 10**9)
    assert read_corpus(tmp_path / "sparse.txt", max_characters=5) == "start"
    with pytest.raises(InputError, match="50,000,000 characters"):
        read_corpus(tmp_path / "sparse.txt")
