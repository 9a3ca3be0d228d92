"""The records of any data source, with normalized column names and their locations for messages."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from octavo.data.readers import read_file, read_hub_dataset, read_objects
from octavo.data.sources import IN_MEMORY_LABEL, DataSource, is_hub_dataset, list_data_files
from octavo.data.tables import TableRow, normalize_column_name
from octavo.data.values import is_blank, quote_value
from octavo.errors import InputError

PLAIN_TEXT_COLUMN = "<plain text>"  # the only column of a record that is a bare string


class Record(NamedTuple):
    values: dict[str, Any]  # by normalized column name
    duplicate_columns: set[str]
    location: str  # such as "row 3 of 'data.csv'"
    is_table_row: bool


def iter_records(source: DataSource, known_columns: Collection[str]) -> Iterator[Record]:
    """Lazily yield the non-blank records of `source`, and raise `InputError` if there are none.

    `known_columns` identifies the header row of a table.
    """
    is_empty = True
    for name, items in _iter_shards(source, known_columns):
        row_number = 1
        for item in items:
            record = _create_record(item, f"row {row_number} of {name}")
            if not all(map(is_blank, record.values.values())):
                is_empty = False
                row_number += 1
                yield record
    if is_empty:
        raise InputError(f"{format_source(source)} is empty")


def format_source(source: DataSource) -> str:
    """Name `source` in a message."""
    return repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else f"the {IN_MEMORY_LABEL}"


def _iter_shards(source: DataSource, known_columns: Collection[str]) -> Iterator[tuple[str, Iterable[Any]]]:
    if not isinstance(source, str | os.PathLike):
        yield format_source(source), read_objects(source)
    elif is_hub_dataset(source):
        yield format_source(source), read_hub_dataset(str(source))
    else:
        for path in list_data_files(Path(source)):
            yield format_source(path), read_file(path, known_columns)


def _create_record(item: Any, location: str) -> Record:
    cells: Iterable[tuple[Any, Any]]
    if isinstance(item, TableRow):
        cells = zip(item.header, item.cells)
    elif isinstance(item, Mapping):
        cells = item.items()
    elif isinstance(item, str) or is_blank(item):
        cells = [(PLAIN_TEXT_COLUMN, item)]
    else:
        raise InputError(f"{location} is the {type(item).__name__} {quote_value(item)}; expected records or strings")

    values: dict[str, Any] = {}
    duplicate_columns = set()
    for name, value in cells:
        column = normalize_column_name(name)
        if column in values:
            duplicate_columns.add(column)
        if is_blank(values.get(column)):
            values[column] = value
    if not is_blank(values.get("id")):
        location += f" (id {quote_value(values['id'])})"
    return Record(values, duplicate_columns, location, is_table_row=isinstance(item, TableRow))
