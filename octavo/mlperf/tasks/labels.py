"""Conversion of the labels in a row to a classifier's class indices."""

from collections.abc import Mapping
from typing import Any

from octavo.data.values import parse_text, quote_value
from octavo.errors import InputError

# GLUE's test splits mark an unlabelled row with -1, and transformers marks an ignored token with -100.
UNLABELLED_INDICES = (-1, -100)
BOOLEAN_INDICES = {"false": 0, "true": 1}


def parse_label(value: Any, id2label: Mapping[int, str]) -> int | None:
    """Return the index of a label that is a name, in any letter case, or an index. None means unlabelled."""
    text = parse_text(value).strip()
    # Each update takes precedence over the entries before it.
    indices = dict(BOOLEAN_INDICES) if len(id2label) == len(BOOLEAN_INDICES) else {}
    indices |= {name.lower(): index for index, name in id2label.items()}
    indices |= {name: index for index, name in id2label.items()}
    index = indices.get(text, indices.get(text.lower()))
    if index is not None:
        return index
    number = parse_number(text)
    if number in UNLABELLED_INDICES:
        return None
    if number is None or number not in id2label:
        raise InputError(
            f"the label {quote_value(text)} is neither one of the model's, {quote_value(list(id2label.values()))}, "
            f"nor an index below {len(id2label)}"
        )
    return int(number)


def parse_number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError):
        return None
