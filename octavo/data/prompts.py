"""Rows that hold a decoder's whole input: `messages`, a `prompt`, or `input_ids`."""

from collections.abc import Mapping
from typing import Any

from octavo.data.columns import ID_FIELD, ColumnMapper, Field, Row, UnusedInputPolicy
from octavo.data.messages import Message, parse_messages
from octavo.data.records import Record
from octavo.data.values import is_blank, parse_list, parse_text, quote_value
from octavo.errors import InputError

# In order of precedence: a tokenized dataset keeps its text, and its ids may include the reference.
INPUT_FIELD_NAMES = ("messages", "prompt", "input_ids")


def _parse_prompt(value: Any) -> str | list[Message]:
    """Parse a text or, as in TRL's conversational datasets, a list of messages."""
    return parse_text(value) if isinstance(value, str | int | float) else parse_messages(value)


def _parse_reference(value: Any) -> str:
    """Return a text, or the content of the last of a list of messages."""
    parsed = _parse_prompt(value)
    return parsed if isinstance(parsed, str) else parsed[-1]["content"]


def _parse_integers(value: Any) -> list[int]:
    items = parse_list(value, "a list of integers")
    for item in items:
        if not isinstance(item, int):
            raise InputError(f"expected a list of integers, but it contains {quote_value(item)}")
    return items


def _parse_tools(value: Any) -> list[Any]:
    is_empty_list = isinstance(value, list) and not value
    return [] if is_empty_list else parse_list(value, "a list of tools")


PROMPT_FIELDS = {
    "prompt": Field(("prompt", "input", "question", "instruction", "text"), parse=_parse_prompt),
    "messages": Field(("messages",), parse=parse_messages),
    "input_ids": Field(("input_ids",), parse=_parse_integers),
    "attention_mask": Field(("attention_mask",), role="metadata", required=False, parse=_parse_integers),
    "tools": Field(("tools",), role="metadata", required=False, parse=_parse_tools),
    "output": Field(
        ("output", "completion", "response", "answer", "reference", "target"),
        role="reference",
        required=False,
        parse=_parse_reference,
    ),
    "id": ID_FIELD,
}


def has_prompt_columns(record: Record, columns: Mapping[str, str] | None) -> bool:
    """Return whether the rows that start with `record` are used as given, unless the user selects a benchmark."""
    field_names = set(columns or {})
    if field_names.intersection(INPUT_FIELD_NAMES):
        return True
    selects_other_input = not field_names <= PROMPT_FIELDS.keys()
    return not selects_other_input and any(name in record.values for name in INPUT_FIELD_NAMES)


class PromptMapper(ColumnMapper):
    """Reads each record's `messages`, `prompt` or `input_ids`. The other two are None, and rows may differ in this."""

    def __init__(
        self,
        columns: Mapping[str, str] | None = None,
        *,
        read_references: bool = True,
        on_unused_input: UnusedInputPolicy = "raise",
    ) -> None:
        # `input` names the primary input of every decoder benchmark.
        columns = {"prompt" if name == "input" else name: column for name, column in (columns or {}).items()}
        super().__init__(PROMPT_FIELDS, columns)
        input_names = [name for name in INPUT_FIELD_NAMES if name in columns] or INPUT_FIELD_NAMES
        shared_fields = {name: field for name, field in self.fields.items() if name not in INPUT_FIELD_NAMES}
        self._mappers = {}
        for input_name in input_names:
            fields = {input_name: self.fields[input_name]} | shared_fields
            self._mappers[input_name] = ColumnMapper(
                fields,
                {name: column for name, column in columns.items() if name in fields},
                read_references=read_references,
                # Messages and token ids are complete, so other columns only describe them.
                on_unused_input=on_unused_input if input_name == "prompt" else "ignore",
            )

    def create_row(self, record: Record) -> Row:
        row = self._select_mapper(record).create_row(record)
        for name in INPUT_FIELD_NAMES:
            row.setdefault(name, None)
        if isinstance(row["prompt"], list):
            row["messages"] = row["prompt"]
            row["prompt"] = None
        if row["input_ids"] is not None and row["attention_mask"] is not None:
            if len(row["attention_mask"]) != len(row["input_ids"]):
                raise InputError(f"{record.location} has an attention_mask and input_ids of different lengths")
            row["input_ids"] = [token for token, mask in zip(row["input_ids"], row["attention_mask"]) if mask]
        return row

    def _select_mapper(self, record: Record) -> ColumnMapper:
        """Prefer an input column that has a value, then one that exists, then the other names of `prompt`."""
        columns = {name: mapper.overrides.get(name, name) for name, mapper in self._mappers.items()}
        present_names = [name for name, column in columns.items() if column in record.values]
        filled_names = [name for name in present_names if not is_blank(record.values[columns[name]])]
        default_name = "prompt" if "prompt" in self._mappers else next(iter(self._mappers))
        candidate_names = filled_names or present_names or [default_name]
        return self._mappers[candidate_names[0]]
