"""The reference answers of extractive question answering."""

import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np

from octavo.data.values import is_blank, parse_text, quote_value
from octavo.errors import InputError

_SERIALIZED_LIST_PREFIXES = ("[{", "{'", '{"', "['", '["', "[]")
_NUMBER = re.compile(r"\d+(?:[,\u00a0\u202f]\d{3})*(?:\.\d+)?")


def parse_answers(value: Any) -> list[str]:
    """Convert SQuAD's list of records, the hub's record of lists, a list of strings or one answer to a list."""
    if isinstance(value, str) and value.startswith(_SERIALIZED_LIST_PREFIXES):
        raise InputError(f"{quote_value(value)} is a list serialized as text; give one plain answer, or use JSON")
    if isinstance(value, Mapping):
        value = value.get("text", [])
    entries = value if isinstance(value, list | tuple | np.ndarray) else [value]
    answers = [entry.get("text") if isinstance(entry, Mapping) else entry for entry in entries]
    if not answers:
        raise InputError("the question has no answer; SQuAD v1.1 scoring needs one, so remove unanswerable questions")
    if any(map(is_blank, answers)):
        raise InputError(f"an answer in {quote_value(value)} has no text")
    return [parse_text(answer) for answer in answers]


def align_numeric_answer(answer: str, context: str) -> str:
    """Return a numeric `answer` as `context` spells it, and any other answer unchanged.

    An answer is a span of its context, but spreadsheets reformat numbers: "8.50" is saved as 8.5 or 8.5E+00.
    """
    value = _parse_number(answer)
    if value is None:
        return answer
    spellings = [spelling for spelling in _NUMBER.findall(context) if _parse_number(spelling) == value]
    return spellings[0] if spellings and answer not in spellings else answer


def _parse_number(text: str) -> Decimal | None:
    without_grouping = re.sub(r"(?<=\d)[, ](?=\d{3}(?!\d))", "", unicodedata.normalize("NFKC", text))
    if not re.fullmatch(r"\d+(\.\d+)?([eE][+-]?\d{1,3})?", without_grouping):
        return None
    return Decimal(without_grouping)
