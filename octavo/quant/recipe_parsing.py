"""Validation of a recipe's mappings, with case-insensitive keys and errors that name the field."""

import dataclasses
import difflib
import functools
import reprlib
from collections.abc import Mapping
from typing import Any, Self

import pydantic
from pydantic.dataclasses import dataclass

from octavo.errors import InputError


def fold_case(value: Any) -> str:
    """Convert a value to lower-case text, so that letter case and quoting do not matter and `true` is no number."""
    return str(value).lower()


def parse_integer(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def require_mapping(content: Any, location: str) -> dict[Any, Any]:
    """Return `content` as a dictionary. An empty YAML section is None."""
    if not isinstance(content, Mapping | None):
        raise InputError(f"{location} must be a mapping of keys and values, got {reprlib.repr(content)}")
    return dict(content or {})


def normalize_keys(model_class: type, content: Any, location: str) -> dict[str, Any]:
    """Return the mapping `content` with lower-case keys, all of which must be fields of `model_class`."""
    field_names = [field.name for field in dataclasses.fields(model_class)]
    entries = {}
    for raw_key, value in require_mapping(content, location).items():
        key = fold_case(raw_key)
        if key in entries:
            raise InputError(f"the key {key!r} is given twice in {location}")
        if key not in field_names:
            suggestions = difflib.get_close_matches(key, field_names, n=1)
            hint = f"did you mean {suggestions[0]!r}?" if suggestions else f"the keys are {', '.join(field_names)}"
            raise InputError(f"unknown key {key!r} in {location}; {hint}")
        entries[key] = value
    return entries


def _describe_validation_error(error: pydantic.ValidationError, location: str) -> str:
    """Describe the first invalid field, or the first inconsistency between fields."""
    details = error.errors()
    first = details[0]
    if not first["loc"]:
        return f"{location}: {first['ctx']['error']}"
    field_name = first["loc"][0]
    # A union has one entry for each of its alternatives.
    messages = [detail["msg"] for detail in details if detail["loc"][:1] == (field_name,)]
    expected = " or ".join(message.removeprefix("Input should be ").split(", unable to")[0] for message in messages)
    return f"{location}: {field_name} must be {expected}; got {reprlib.repr(first['input'])}"


_get_type_adapter = functools.cache(pydantic.TypeAdapter)


def validate_entries(model_class: Any, entries: dict[str, Any], location: str) -> Any:
    try:
        return _get_type_adapter(model_class).validate_python(entries)
    except pydantic.ValidationError as error:
        raise InputError(_describe_validation_error(error, location)) from error


@dataclass(frozen=True)
class Scheme:
    """Parsing that the schemes share. Keys and values may be in any letter case."""

    @classmethod
    def parse(cls, content: Any, location: str) -> Self:
        """Validate the mapping `content`. An `InputError` names `location` and the field."""
        return cls._parse_with_inherited({}, content, location)

    def override(self, content: Any, location: str) -> Self:
        """Return this scheme with the fields of the mapping `content` replaced. Validates like `parse`."""
        return self._parse_with_inherited(dataclasses.asdict(self), content, location)

    @classmethod
    def _parse_with_inherited(cls, inherited: dict[str, Any], content: Any, location: str) -> Self:
        return validate_entries(cls, cls._complete_entries(inherited, normalize_keys(cls, content, location)), location)

    @classmethod
    def _complete_entries(cls, inherited: dict[str, Any], entries: dict[str, Any]) -> dict[str, Any]:
        """Return the field values, given those of the overridden scheme and the mapping's `entries`."""
        return inherited | entries

    @pydantic.model_validator(mode="before")
    @classmethod
    def _fold_keys(cls, content: Any) -> Any:
        return normalize_keys(cls, content, "the scheme") if isinstance(content, Mapping) else content

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _fold_values(cls, value: Any) -> str:
        return fold_case(value)
