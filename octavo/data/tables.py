"""CSV, TSV and Excel tables: locating the header, and the delimiter and quoting of a text table."""

import csv
import itertools
import re
import threading
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from octavo.data.values import is_blank, quote_value
from octavo.errors import InputError
from octavo.utils.text_io import MAX_DATA_BYTES, read_text

MAX_HEADER_ROW = 10  # title rows may precede the header
DELIMITERS = ",;\t|"
SPREADSHEET_ERRORS = ("#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!")

_INTEGRAL_FLOAT = re.compile(r"-?\d+\.0")
_FIELD_SIZE_LIMIT_LOCK = threading.Lock()


class TableRow(NamedTuple):
    """Unlike a dictionary, this keeps duplicate column names."""

    header: Sequence[Any]
    cells: Sequence[Any]


class _Header(NamedTuple):
    cells: Sequence[Any]
    row_index: int
    known_count: int

    @property
    def rank(self) -> tuple[int, int, int]:
        """Prefer the most known columns, then the widest first row, then the earliest row."""
        first_row_width = len(self.cells) if self.row_index == 0 else 0
        return self.known_count, first_row_width, -self.row_index


def normalize_column_name(name: Any) -> str:
    return str(name).strip().lower()


def read_delimited_file(path: Path, known_columns: Collection[str]) -> Iterator[TableRow]:
    """Read a CSV or TSV file, with the delimiter that yields the best header."""
    lines = re.findall(r"[^\n]*\n|[^\n]+", read_text(path, MAX_DATA_BYTES))
    headers = {
        delimiter: _find_header(_iter_csv_rows(csv.reader(lines, delimiter=delimiter)), known_columns)
        for delimiter in DELIMITERS
    }
    delimiter = max(headers, key=lambda candidate: headers[candidate].rank)
    header = headers[delimiter]
    rows: Iterable[list[str]] = _parse_quoted_rows(lines, delimiter, header, path)
    if delimiter == "\t" and _has_one_row_per_line(lines, delimiter, header):
        # TSV has two dialects: spreadsheets quote cells, and most programs write quotes as ordinary characters.
        try:
            rows = list(rows)
        except _QuotingError:
            rows = [line.removesuffix("\n").split(delimiter) for line in lines[header.row_index :]]
    return _create_table_rows(rows)


def read_worksheets(worksheets: Sequence[Any], path: Path, known_columns: Collection[str]) -> Iterator[TableRow]:
    """Read the visible openpyxl worksheet whose header has the most known columns."""
    visible_sheets = [sheet for sheet in worksheets if sheet.sheet_state == "visible"]
    headers = {sheet: _find_header(_iter_sheet_rows(sheet), known_columns) for sheet in visible_sheets}
    max_known_count = max(header.known_count for header in headers.values())
    candidates = [sheet for sheet, header in headers.items() if header.known_count == max_known_count]
    if max_known_count > 0 and len(candidates) > 1:
        titles = [sheet.title for sheet in candidates]
        raise InputError(f"{str(path)!r} has data in the sheets {quote_value(titles)}; save one as its own file")
    sheet = candidates[0]
    header = headers[sheet]
    rows = itertools.islice(_iter_sheet_rows(sheet), header.row_index, None)
    # A workbook omits the empty cells at the end of a row.
    return _create_table_rows(cells + [""] * (len(header.cells) - len(cells)) for cells in rows)


class _QuotingError(InputError):
    """The file violates RFC 4180's quoting rules."""


def _find_header(rows: Iterable[Sequence[Any]], known_columns: Collection[str]) -> _Header:
    candidates = []
    for row_index, cells in enumerate(itertools.islice(rows, MAX_HEADER_ROW)):
        known_names = {normalize_column_name(cell) for cell in cells}.intersection(known_columns)
        candidates.append(_Header(cells, row_index, len(known_names)))
    return max(candidates, key=lambda header: header.rank, default=_Header([], 0, 0))


def _iter_csv_rows(reader: Iterator[list[str]]) -> Iterator[list[str]]:
    """Iterate over `reader`, lifting csv's process-wide field size limit only while a row is parsed."""
    while True:
        with _FIELD_SIZE_LIMIT_LOCK:
            previous_limit = csv.field_size_limit(MAX_DATA_BYTES)
            try:
                cells = next(reader, None)
            finally:
                csv.field_size_limit(previous_limit)
        if cells is None:
            return
        yield cells


def _parse_quoted_rows(lines: list[str], delimiter: str, header: _Header, path: Path) -> Iterator[list[str]]:
    """Yield the header and the rows after it."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    may_be_unquoted = _has_one_row_per_line(lines, delimiter, header)
    start_line = 0
    try:
        for cells in itertools.islice(_iter_csv_rows(reader), header.row_index, None):
            row_lines = lines[start_line : reader.line_num]
            is_data_row = start_line > 0
            if (
                is_data_row
                and may_be_unquoted
                and len(row_lines) > 1
                and _is_probably_several_rows(row_lines, delimiter)
            ):
                raise InputError(
                    f"lines {start_line + 1} to {reader.line_num} of {str(path)!r} are ambiguous: either one row with "
                    "a quoted line break, or several rows with an unbalanced quote; save the data as JSON Lines"
                )
            if not all(map(is_blank, cells[len(header.cells) :])):
                raise InputError(
                    f"line {reader.line_num} of {str(path)!r} has more cells ({len(cells)}) than the header "
                    f"({len(header.cells)}); quote any text that contains {delimiter!r}"
                )
            yield cells
            start_line = reader.line_num
    except csv.Error as error:
        raise _QuotingError(
            f"the row from line {start_line + 1} to line {reader.line_num} of {str(path)!r} has an unbalanced quote "
            f"({str(error)!r}); put the whole cell in quotes, and double each quote inside it"
        ) from error


def _has_one_row_per_line(lines: list[str], delimiter: str, header: _Header) -> bool:
    """Return whether every line has the header's number of cells when quotes are ordinary characters."""
    delimiter_count = len(header.cells) - 1
    table_lines = itertools.islice(lines, header.row_index, None)
    return delimiter_count > 0 and all(line.count(delimiter) == delimiter_count for line in table_lines if line.strip())


def _is_probably_several_rows(row_lines: list[str], delimiter: str) -> bool:
    """Return whether `row_lines` has several non-blank lines, and no delimiter that is probably punctuation."""
    is_punctuation = delimiter != "\t" and any(f"{delimiter} " in line for line in row_lines)
    return not is_punctuation and sum(1 for line in row_lines if line.strip()) > 1


def _iter_sheet_rows(sheet: Any) -> Iterator[list[Any]]:
    sheet.reset_dimensions()  # some programs declare a smaller range than they write
    for values in sheet.iter_rows(values_only=True):
        yield ["" if value is None else value for value in values]


def _create_table_rows(rows: Iterable[Sequence[Any]]) -> Iterator[TableRow]:
    """Pair the first of `rows` with each later one. Concatenated files repeat their header, which is skipped."""
    row_iterator = iter(rows)
    header = next(row_iterator, [])
    for cells in row_iterator:
        if cells != header:
            yield TableRow(header, [_normalize_cell(cell) for cell in cells])


def _normalize_cell(cell: Any) -> Any:
    """Undo what editors and spreadsheets add: padding spaces, decomposed accents, and `.0` after an integer."""
    if not isinstance(cell, str):
        return cell
    if cell in SPREADSHEET_ERRORS:
        return None
    text = unicodedata.normalize("NFC", cell.strip(" "))
    return text.removesuffix(".0") if _INTEGRAL_FLOAT.fullmatch(text) else text
