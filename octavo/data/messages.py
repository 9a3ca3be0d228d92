"""Chat messages in the format of OpenAI and transformers: a list of objects with `role` and `content`."""

from collections.abc import Mapping
from typing import Any

from octavo.data.values import parse_list, parse_text, quote_value, validate_text
from octavo.errors import InputError

ROLES = ("system", "developer", "user", "assistant", "tool")

Message = dict[str, Any]


def parse_messages(value: Any) -> list[Message]:
    """Validate a conversation, and convert each `content` to text. Other keys, such as `tool_calls`, are kept."""
    entries = parse_list(value, "a list of messages with `role` and `content`")
    messages = []
    for index, entry in enumerate(entries):
        try:
            messages.append(_parse_message(entry))
        except InputError as error:
            raise InputError(f"messages[{index}]: {error}") from error
    validate_text("".join(message["content"] for message in messages), "the conversation")
    return messages


def _parse_message(entry: Any) -> Message:
    if not isinstance(entry, Mapping) or "role" not in entry:
        raise InputError(f"expected an object with `role` and `content`, got {quote_value(entry)}")
    # Parquet gives every message the keys of all messages, and templates test whether a key is present.
    message = {key: value for key, value in entry.items() if value is not None}
    role = str(entry["role"]).strip().lower()
    if role not in ROLES:
        raise InputError(f"the role {quote_value(entry['role'])} is unknown; expected one of {', '.join(ROLES)}")
    if "content" not in message and "tool_calls" not in message:
        raise InputError("the message has no `content`")
    return message | {"role": role, "content": _parse_content(message.get("content", ""))}


def _parse_content(content: Any) -> str:
    """Return plain content, or join a list of text parts by line breaks, as vLLM does."""
    if not isinstance(content, list | tuple):
        return parse_text(content)
    for part in content:
        if not isinstance(part, Mapping) or part.get("type") != "text":
            raise InputError(f"only content parts of the type 'text' are supported, got {quote_value(part)}")
    return "\n".join(parse_text(part.get("text")) for part in content)
