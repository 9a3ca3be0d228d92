"""Rendering of chat messages with a tokenizer's chat template."""

from collections.abc import Sequence
from typing import Any

from octavo.data.messages import parse_messages
from octavo.errors import InputError


def encode_messages(
    tokenizer: Any, messages: Any, tools: Sequence[Any] | None = None, *, continue_final_message: bool = False
) -> list[int]:
    """Validate and tokenize a conversation. Unless it ends with the assistant's message, the generation prompt follows.

    With `continue_final_message`, a final assistant message is left open, so that the model continues it.
    """
    conversation = parse_messages(messages)
    if not tokenizer.chat_template:
        raise InputError(
            f"the tokenizer {tokenizer.name_or_path or type(tokenizer).__name__} has no chat template, so it cannot "
            "render messages; use a plain prompt, or pass --tokenizer with a tokenizer that has one"
        )
    ends_with_assistant = conversation[-1]["role"] == "assistant"
    try:
        text = tokenizer.apply_chat_template(
            conversation,
            tools=tools or None,
            add_generation_prompt=not ends_with_assistant,
            continue_final_message=continue_final_message and ends_with_assistant,
            tokenize=False,
        )
    except Exception as error:  # a template can raise any exception, such as for roles that do not alternate
        raise InputError(f"the chat template rejects the messages: {error}") from error
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]  # the template writes special tokens
