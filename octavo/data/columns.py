"""Mapping a source's columns to the fields that a task needs."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from octavo.data.records import PLAIN_TEXT_COLUMN, Record, iter_records
from octavo.data.sources import DataSource
from octavo.data.tables import normalize_column_name
from octavo.data.values import find_text_irregularity, is_blank, parse_text, quote_value
from octavo.errors import InputError

logger = logging.getLogger(__name__)

# Columns that usually carry model input, so that ignoring one changes the prompt.
INPUT_COLUMNS = ("context", "passage", "article", "document", "question", "instruction", "system_prompt", "messages")
# These may instead hold the other columns rendered through a template, as Alpaca's `text` and OpenOrca's `input` do.
RENDERED_COLUMNS = ("input", "prompt", "text")

_MLPERF_INSTRUCTION = re.compile(r"Summarize the following news article(:\s*$| in 128 tokens\. Please output)")

Row = dict[str, Any]  # by field name; an optional field without a value is None
UnusedInputPolicy = Literal["raise", "warn", "ignore"]


class LocatedRow(Row):
    """A row with its record's `location`, for errors that are detected after parsing. Compares equal to a dict."""

    def __init__(self, fields: Row, location: str) -> None:
        super().__init__(fields)
        self.location = location


class Field(NamedTuple):
    """One value that a task reads from each record."""

    column_names: tuple[str, ...]  # in order of preference
    role: Literal["input", "reference", "metadata"] = "input"
    required: bool = True
    parse: Callable[[Any], Any] = parse_text  # converts a non-blank value, or raises InputError


ID_FIELD = Field(("id",), role="metadata", required=False, parse=lambda value: str(value).strip())


def is_custom_instruction(value: Any) -> bool:
    """Return False for the `instruction` values of MLPerf's files, which only repeat the benchmark's template."""
    return isinstance(value, str) and not _MLPERF_INSTRUCTION.match(value)


class ColumnMapper:
    """Converts the records of one source to rows, reading each field from the same column throughout.

    The first of `fields` is the primary input, which a bare string fills. `columns` maps field names to the user's
    column names; naming the primary input's column also confirms that other input columns are to be ignored.
    """

    def __init__(
        self,
        fields: Mapping[str, Field],
        columns: Mapping[str, str] | None = None,
        *,
        read_references: bool = True,
        on_unused_input: UnusedInputPolicy = "raise",
    ) -> None:
        self.overrides = {name: normalize_column_name(column) for name, column in (columns or {}).items()}
        unknown_fields = [name for name in self.overrides if name not in fields]
        if unknown_fields:
            raise InputError(f"--column names the unknown field {unknown_fields[0]!r}; the fields are {list(fields)}")
        self.fields = {name: self._apply_overrides(name, field) for name, field in fields.items()}
        self.primary_field = next(iter(fields))
        self._read_references = read_references
        self._on_unused_input = "ignore" if self.primary_field in self.overrides else on_unused_input
        self._selected_columns: dict[str, str] = {}
        self._logged_warnings: set[str] = set()

    @property
    def known_columns(self) -> set[str]:
        return {column for field in self.fields.values() for column in field.column_names}

    def iter_rows(self, source: DataSource) -> Iterator[Row]:
        return map(self.create_row, iter_records(source, self.known_columns))

    def find_columns(self, record: Record) -> dict[str, str]:
        """Map each field to its preferred column that no earlier field reads, even if that column is blank."""
        if PLAIN_TEXT_COLUMN in record.values:
            return {self.primary_field: PLAIN_TEXT_COLUMN}
        columns: dict[str, str] = {}
        for name, field in self.fields.items():
            present_columns = [column for column in field.column_names if column in record.values]
            if name not in self.overrides:
                present_columns = [column for column in present_columns if column not in columns.values()]
            if present_columns:
                columns[name] = present_columns[0]
        return columns

    def find_unused_input(self, record: Record) -> str | None:
        """Return a column of `record` that carries model input and that no field reads."""
        if self._on_unused_input == "ignore":
            return None
        columns = self.find_columns(record)
        inputs = [record.values[column] for name, column in columns.items() if self.fields[name].role == "input"]
        input_texts = [value.strip() for value in inputs if isinstance(value, str) and value.strip()]
        prompt = record.values["prompt"] if "prompt" in columns.values() else None
        for column in (*INPUT_COLUMNS, *RENDERED_COLUMNS):
            value = record.values.get(column)
            is_in_prompt = isinstance(value, str) and isinstance(prompt, str) and value.strip() in prompt
            if column not in columns.values() and not is_in_prompt and not _is_redundant(column, value, input_texts):
                return column
        return None

    def create_row(self, record: Record) -> Row:
        """Parse and validate each field of `record`. An `InputError` names the record, the column and the field."""
        columns = self.find_columns(record)
        self._reject_table_annotation(record, columns)
        row: Row = dict.fromkeys(self.fields)
        for name, field in self.fields.items():
            if field.role == "reference" and not self._read_references:
                continue
            if name in columns:
                self._validate_column(record, name, columns[name])
                row[name] = self._parse_value(record, name, columns[name])
            elif field.required or name in self.overrides:
                raise InputError(self._describe_missing_column(record, name))
        self._validate_inputs(record, columns[self.primary_field])
        return LocatedRow(row, record.location)

    def _apply_overrides(self, name: str, field: Field) -> Field:
        if name in self.overrides:
            return field._replace(column_names=(self.overrides[name],))
        # A column that the user assigned to one field must not also fill another by its name.
        free_columns = tuple(column for column in field.column_names if column not in self.overrides.values())
        return field._replace(column_names=free_columns)

    def _reject_table_annotation(self, record: Record, columns: dict[str, str]) -> None:
        """Reject a table's row of totals or units, which has none of a task's several required inputs."""
        input_columns = [
            column
            for name, column in columns.items()
            if self.fields[name].role == "input" and self.fields[name].required
        ]
        has_input = any(not is_blank(record.values[column]) for column in input_columns)
        if record.is_table_row and len(input_columns) > 1 and not has_input:
            raise InputError(
                f"{record.location} has no value in any of the columns {input_columns}; remove rows of totals or units"
            )

    def _validate_column(self, record: Record, name: str, column: str) -> None:
        if column in record.duplicate_columns:
            raise InputError(
                f"{record.location} has several columns named {column!r} (letter case is ignored), "
                f"so the field {name!r} is ambiguous; rename all but one"
            )
        selected_column = self._selected_columns.setdefault(name, column)
        if column != selected_column:
            raise InputError(
                f"{record.location} has the field {name!r} in the column {column!r}, but earlier rows have it in "
                f"{selected_column!r}; give every row the same columns, or select one with --column {name}=NAME"
            )

    def _parse_value(self, record: Record, name: str, column: str) -> Any:
        field = self.fields[name]
        value = record.values[column]
        if is_blank(value):
            if not field.required:
                return None
            message = f"{record.location} has no value in the column {column!r} (field {name!r})"
            if field.role != "input" or not isinstance(value, str):
                raise InputError(message)
            self._warn_once(f"empty {name}", f"{message}; empty texts are run as they are")
            return ""
        try:
            parsed_value = field.parse(value)
        except InputError as error:
            raise InputError(f"{record.location}, column {column!r} (field {name!r}): {error}") from error
        irregularity = find_text_irregularity(parsed_value) if isinstance(parsed_value, str) else None
        if irregularity is not None:
            self._warn_once(
                irregularity,
                f"{record.location}, column {column!r}, {irregularity}; it is used as stored, and may tokenize and "
                "score differently from text that looks the same",
            )
        return parsed_value

    def _validate_inputs(self, record: Record, primary_column: str) -> None:
        """Check that the primary input's column is the row's actual input, and that no other input is dropped."""
        advice = f"merge the input into one column, or confirm the column with --column {self.primary_field}=NAME"
        unused_column = self.find_unused_input(record)
        if unused_column is not None:
            message = (
                f"{record.location} has input in the column {unused_column!r}, which is not read: "
                f"the field {self.primary_field!r} comes from {primary_column!r}; {advice}"
            )
            if self._on_unused_input == "raise":
                raise InputError(message)
            self._warn_once("unused input", message)
        if self._on_unused_input == "raise" and primary_column == "text" and _has_rendered_text(record):
            raise InputError(
                f"{record.location} has its instruction inside the column 'text', so that column is a rendered "
                f"example and may contain the reference; {advice}"
            )

    def _describe_missing_column(self, record: Record, name: str) -> str:
        expected_columns = " or ".join(map(repr, self.fields[name].column_names))
        return (
            f"{record.location} has no column for the field {name!r}: expected {expected_columns or 'its own column'}, "
            f"found {quote_value(list(record.values))}; select a column with --column {name}=NAME"
        )

    def _warn_once(self, key: str, message: str) -> None:
        if key not in self._logged_warnings:
            self._logged_warnings.add(key)
            logger.warning("%s", message)


@contextmanager
def report_row_errors(row: Row) -> Iterator[None]:
    """Add the location of `row` to an `InputError`."""
    try:
        yield
    except InputError as error:
        if not isinstance(row, LocatedRow):
            raise
        raise InputError(f"{row.location}: {error}") from error


def _is_redundant(column: str, value: Any, input_texts: list[str]) -> bool:
    """Return whether the `value` of an unread column adds nothing to the `input_texts` that are read."""
    if is_blank(value):
        return True
    if column == "instruction" and not is_custom_instruction(value):
        return True
    if not isinstance(value, str) or not input_texts:
        return False
    if column in RENDERED_COLUMNS and all(text in value for text in input_texts):
        return True
    return value.strip() in input_texts


def _has_rendered_text(record: Record) -> bool:
    """Return whether the `text` column contains the record's `instruction`, as Alpaca's does."""
    instruction = record.values.get("instruction")
    if is_blank(instruction) or not is_custom_instruction(instruction):
        return False
    return str(instruction) in str(record.values["text"])
