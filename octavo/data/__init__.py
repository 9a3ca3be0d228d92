"""Reading evaluation and calibration data: source -> records (the file's columns) -> rows (a task's fields)."""

from octavo.data.columns import ID_FIELD, ColumnMapper, Field, Row
from octavo.data.corpus import read_corpus
from octavo.data.sources import SAMPLE, SAMPLE_DIRECTORY, DataSource, describe_data, resolve_source
from octavo.data.values import validate_text

__all__ = [
    "ID_FIELD",
    "SAMPLE",
    "SAMPLE_DIRECTORY",
    "ColumnMapper",
    "DataSource",
    "Field",
    "Row",
    "describe_data",
    "read_corpus",
    "resolve_source",
    "validate_text",
]
