"""Normalization of the prompt types that the API accepts to strings and lists of token ids."""

import numbers
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np
from torch import Tensor

from octavo.data import validate_text
from octavo.errors import InputError
from octavo.language.chat import encode_messages
from octavo.language.checkpoint import Checkpoint
from octavo.language.tokenizer import encode_prompt

# Text, chat messages, token ids, or a tokenizer's output with `input_ids`.
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | np.ndarray | Tensor | Mapping[str, Any]
Prompts = Prompt | Iterable[Prompt]

EXPECTED_TYPES = "text, a list of messages, a sequence of integer token ids, or a tokenizer's output with input_ids"
# Keys of a tokenizer's output that are applied or checked, or that only describe the tokens.
ENCODING_KEYS = ("input_ids", "attention_mask", "token_type_ids", "length", "offset_mapping", "special_tokens_mask")


def tokenize_prompts(checkpoint: Checkpoint, prompts: Prompts, chat: bool = False) -> list[list[int]]:
    """Return the token ids of one prompt or of a batch of prompts. With `chat`, a text is one user message."""
    token_lists = []
    for index, prompt in enumerate(_split_batch(prompts)):
        if chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": validate_text(prompt, f"prompt {index}")}]
        if _is_conversation(prompt):
            token_lists.append(encode_messages(checkpoint.tokenizer, prompt, continue_final_message=True))
        elif isinstance(prompt, str):
            token_lists.append(_encode_text(checkpoint, validate_text(prompt, f"prompt {index}")))
        elif isinstance(prompt, Mapping):
            token_lists += _read_encoding(prompt)
        else:
            token_lists.append(_read_token_ids(prompt, f"prompt {index}"))
    return token_lists


def _split_batch(prompts: Any) -> list[Any]:
    """Return the prompts of a batch, or a list of one prompt."""
    if isinstance(prompts, str | Mapping) or _is_conversation(prompts):
        return [prompts]
    items = _convert_to_list(prompts, "prompts")
    if not items:
        raise InputError("prompts is empty; pass at least one prompt")
    is_token_sequence = isinstance(_convert_array(items[0]), numbers.Number)
    return [items] if is_token_sequence else items


def _is_conversation(prompt: Any) -> bool:
    first_item = prompt[0] if isinstance(prompt, list | tuple) and prompt else None
    return isinstance(first_item, Mapping) and ("role" in first_item or "content" in first_item)


def _encode_text(checkpoint: Checkpoint, text: str) -> list[int]:
    tokens = encode_prompt(checkpoint.tokenizer, text)
    bos_token_id = checkpoint.config.bos_token_id
    if not tokens and bos_token_id is not None:
        return [bos_token_id]  # an empty prompt means unconditional generation
    return tokens


def _read_encoding(encoding: Mapping[str, Any]) -> list[list[int]]:
    """Return the rows of a tokenizer's output, without their padding."""
    if "input_ids" not in encoding:
        raise InputError(f"a prompt must be {EXPECTED_TYPES}; got a dictionary with the keys {list(encoding)}")
    unsupported_keys = [key for key in encoding if key not in ENCODING_KEYS]
    if unsupported_keys:
        raise InputError(f"the prompt's key {unsupported_keys[0]!r} is not supported")
    token_lists = _read_rows(encoding, "input_ids")
    if encoding.get("token_type_ids") is not None and any(map(any, _read_rows(encoding, "token_type_ids"))):
        raise InputError("a prompt's token_type_ids must all be 0")
    if encoding.get("attention_mask") is None:
        return token_lists
    masks = _read_rows(encoding, "attention_mask")
    if list(map(len, masks)) != list(map(len, token_lists)):
        raise InputError("a prompt's attention_mask must have the same shape as its input_ids")
    return [
        [token for token, is_attended in zip(tokens, mask) if is_attended] for tokens, mask in zip(token_lists, masks)
    ]


def _read_rows(encoding: Mapping[str, Any], key: str) -> list[list[int]]:
    allow_booleans = key == "attention_mask"
    return [_read_token_ids(row, key, allow_booleans) for row in _split_batch(encoding[key])]


def _read_token_ids(values: Any, description: str, allow_booleans: bool = False) -> list[int]:
    token_ids = [_convert_array(value) for value in _convert_to_list(values, description)]
    for value in token_ids:
        if not isinstance(value, int) or (isinstance(value, bool) and not allow_booleans):
            raise InputError(f"{description} must be {EXPECTED_TYPES}; it contains a {type(value).__name__}")
    return token_ids


def _convert_to_list(values: Any, description: str) -> list[Any]:
    values = _convert_array(values)
    if not isinstance(values, Iterable) or isinstance(values, bytes | bytearray | Set):
        raise InputError(f"{description} must be {EXPECTED_TYPES}; got {type(values).__name__}")
    return list(values)


def _convert_array(value: Any) -> Any:
    """Convert a NumPy or PyTorch array or scalar to its Python equivalent."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic | Tensor) else value
