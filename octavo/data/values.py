"""Validation and conversion of single cell values."""

import math
import numbers
import re
import reprlib
import unicodedata
from typing import Any

from octavo.errors import InputError

MAX_TEXT_CHARACTERS = 2 * 10**6  # a context of 131,072 tokens holds about 600,000 characters

_SURROGATE = re.compile("[\ud800-\udfff]")
_MESSAGE_REPR = reprlib.Repr()
_MESSAGE_REPR.maxstring = 60
_MESSAGE_REPR.maxlist = 12


def quote_value(value: object) -> str:
    """Format file content for a message: shortened, and with control codes escaped."""
    return _MESSAGE_REPR.repr(value)


def is_blank(value: Any) -> bool:
    """Return whether `value` is None, NaN or only whitespace."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def validate_text(text: str, description: str) -> str:
    """Return `text`, or raise `InputError` if it would exhaust a tokenizer's memory or crash it."""
    if len(text) > MAX_TEXT_CHARACTERS:
        raise InputError(f"{description} has {len(text):,} characters; the limit is {MAX_TEXT_CHARACTERS:,}")
    surrogate = None if text.isascii() else _SURROGATE.search(text)
    if surrogate:
        raise InputError(
            f"{description} is not valid Unicode: unpaired surrogate {surrogate[0]!a} at index {surrogate.start()}"
        )
    return text


def find_text_irregularity(text: str) -> str | None:
    """Describe an invisible property of `text` that changes its tokens, if it has one."""
    if not unicodedata.is_normalized("NFC", text):
        return "is not in Unicode form NFC"
    if text.count("\u00a0") > text.count(" ") + 1:
        return "separates its words with no-break spaces"
    return None


def parse_text(value: Any) -> str:
    """Convert a string or a number to text. Tables store the integer 1990 as 1990.0, which becomes "1990"."""
    if isinstance(value, str):
        return validate_text(value, "the text")
    if not isinstance(value, numbers.Real):
        raise InputError(f"expected text, got the {type(value).__name__} {quote_value(value)}")
    return str(value).removesuffix(".0")


def parse_list(value: Any, expected: str) -> list[Any]:
    """Convert a non-empty list, tuple, array or tensor to a list. `expected` describes it in error messages."""
    if isinstance(value, str):
        raise InputError(
            f"expected {expected}, got the text {quote_value(value)}; "
            "a CSV or Excel cell cannot hold a list, so save such data as JSON Lines or Parquet"
        )
    items = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(items, list | tuple) or not items:
        raise InputError(f"expected {expected}, got {quote_value(value)}")
    return list(items)
