"""Calibration lists: files that select rows by their `id`."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from octavo.data.columns import Row
from octavo.data.values import quote_value
from octavo.errors import InputError
from octavo.utils.text_io import read_text


def read_id_list(path: Path) -> list[str]:
    """Return the whitespace-separated ids in `path`."""
    ids = read_text(path).split()
    if not ids:
        raise InputError(f"the id list {str(path)!r} is empty")
    return ids


def select_rows_by_id(rows: Iterable[Row], ids: Sequence[str], source_name: str) -> list[Row]:
    """Return the row of each of `ids`, in their order. Other rows are not kept in memory."""
    requested_ids = set(ids)
    rows_by_id: dict[str, Row] = {}
    for row in rows:
        if row["id"] not in requested_ids:
            continue
        first_row = rows_by_id.setdefault(row["id"], row)
        if row != first_row:
            raise InputError(f"{source_name} has different rows with the id {quote_value(row['id'])}")
    missing_ids = [row_id for row_id in ids if row_id not in rows_by_id]
    if missing_ids:
        raise InputError(
            f"{len(missing_ids)} of the {len(ids)} listed ids, such as {quote_value(missing_ids[0])}, "
            f"are not in the 'id' column of {source_name}"
        )
    return [rows_by_id[row_id] for row_id in ids]
