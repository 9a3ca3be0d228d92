"""One reader per data format. Each yields mappings, `TableRow`s or bare strings."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from octavo.data.restricted_pickle import read_pickled_frame
from octavo.data.sources import DATA_SUFFIXES, SAMPLE, TEXT_SUFFIXES, get_format_suffix, is_saved_dataset
from octavo.data.tables import TableRow, read_delimited_file, read_worksheets
from octavo.data.values import quote_value
from octavo.errors import InputError
from octavo.utils.text_io import (
    COMPRESSION_SUFFIXES,
    MAX_DATA_BYTES,
    MAX_LINE_CHARACTERS,
    open_binary,
    parse_json,
    read_json,
    read_lines,
    read_text_prefix,
)

PARQUET_BATCH_ROWS = 256
MAX_REASON_CHARACTERS = 300
DEFAULT_HUB_SPLIT = "validation"

# An object on the first line and another after it, with no comma between: never one JSON document.
_JSON_LINES_PREFIX = re.compile(r"\s*\{.*\}[ \t]*\n\s*\{")


def read_file(path: Path, known_columns: Collection[str]) -> Iterable[Any]:
    """Read `path` in the format that its suffix names."""
    suffix = get_format_suffix(path)
    if is_saved_dataset(path):
        return _read_saved_dataset(path)
    if suffix in TEXT_SUFFIXES:
        return read_lines(path)
    if suffix in (".jsonl", ".ndjson"):
        return _read_json_lines(path)
    if suffix == ".json":
        return _read_json(path)
    if suffix in (".csv", ".tsv"):
        return read_delimited_file(path, known_columns)
    if suffix == ".xlsx":
        return _read_workbook(path, known_columns)
    if suffix == ".parquet":
        return _read_parquet(path)
    if suffix in (".pkl", ".pickle"):
        with _report_read_errors(f"cannot read {str(path)!r} as a pickled DataFrame"):
            return read_objects(read_pickled_frame(path))
    raise InputError(
        f"{str(path)!r} has an unsupported suffix; expected one of {', '.join(DATA_SUFFIXES)}, "
        f"optionally followed by {', '.join(COMPRESSION_SUFFIXES)}"
    )


def read_objects(objects: Any) -> Iterable[Any]:
    """Read a pandas DataFrame, or an iterable of records or strings."""
    if hasattr(objects, "itertuples"):
        header = list(objects.columns)
        rows = objects.astype(object).where(objects.notna(), None).itertuples(index=False, name=None)
        return (TableRow(header, cells) for cells in rows)
    if isinstance(objects, Mapping):  # iterating over it would yield its keys as texts
        raise InputError(
            f"the data is a mapping with the keys {quote_value(list(objects))}; pass a list of records, or one split"
        )
    if not isinstance(objects, Iterable):
        raise InputError(f"the data must be a path or an iterable of records, got {type(objects).__name__}")
    return objects


def read_hub_dataset(source: str) -> Iterator[Any]:
    """Stream the dataset `owner/name[:config[:split]]`."""
    import datasets

    name, _, options = source.partition(":")
    config, _, split = options.partition(":")
    with _report_read_errors(
        f"{source!r} is not a local file and cannot be loaded from the hub "
        f"(give --data or --calibration a file, or `{SAMPLE}` for the bundled one)"
    ):
        yield from datasets.load_dataset(name, config or None, split=split or DEFAULT_HUB_SPLIT, streaming=True)


@contextmanager
def _report_read_errors(message: str) -> Iterator[None]:
    """Convert a reading library's exceptions, which share no base class, to `InputError`."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        raise InputError(f"{message}: {type(error).__name__}: {first_line[:MAX_REASON_CHARACTERS]!r}") from error


def _read_json_lines(path: Path) -> Iterator[Any]:
    for line_number, line in enumerate(read_lines(path), start=1):
        if line.strip():
            yield parse_json(line, f"line {line_number} of {str(path)!r}")


def _read_json(path: Path) -> Iterable[Any]:
    """Read an array of records, an object with one under `data`, or SQuAD's nested layout."""
    # C4's shards and the output of `Dataset.to_json` are JSON Lines with the suffix .json.
    if _JSON_LINES_PREFIX.match(read_text_prefix(path, MAX_LINE_CHARACTERS)):
        return _read_json_lines(path)
    content = read_json(path, MAX_DATA_BYTES)
    items = content.get("data") if isinstance(content, dict) else content
    if not isinstance(items, list):
        raise InputError(f"{str(path)!r} must hold an array of records, at the top level or under the key 'data'")
    if items and isinstance(items[0], dict) and "paragraphs" in items[0]:
        return _flatten_squad_articles(items, path)
    return items


def _flatten_squad_articles(articles: list[Any], path: Path) -> Iterator[dict[str, Any]]:
    for article_number, article in enumerate(articles, start=1):
        with _report_read_errors(
            f"article {article_number} of {str(path)!r} lacks SQuAD's layout (paragraphs, with context and qas)"
        ):
            for paragraph in article["paragraphs"]:
                for question in paragraph["qas"]:
                    yield {"context": paragraph["context"], **question}


def _read_workbook(path: Path, known_columns: Collection[str]) -> Iterator[TableRow]:
    import openpyxl

    with _report_read_errors(f"cannot read {str(path)!r} as an Excel workbook"), open_binary(path) as file:
        workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
        yield from read_worksheets(workbook.worksheets, path, known_columns)


def _read_parquet(path: Path) -> Iterator[TableRow]:
    from pyarrow.parquet import ParquetFile

    with _report_read_errors(f"cannot read {str(path)!r} as Parquet"), open_binary(path) as file:
        for batch in ParquetFile(file).iter_batches(PARQUET_BATCH_ROWS):
            header = batch.schema.names
            columns = [column.to_pylist() for column in batch.columns]
            for cells in zip(*columns):
                yield TableRow(header, cells)


def _read_saved_dataset(directory: Path) -> Iterator[Any]:
    import datasets

    with _report_read_errors(f"cannot read {str(directory)!r} as the output of save_to_disk"):
        dataset = datasets.load_from_disk(str(directory))
        if isinstance(dataset, datasets.DatasetDict):
            splits = list(dataset)
            if len(splits) > 1:
                raise InputError(
                    f"{str(directory)!r} has the splits {quote_value(splits)}; "
                    f"select one, such as {str(directory / splits[0])!r}"
                )
            dataset = dataset[splits[0]]
        yield from dataset
