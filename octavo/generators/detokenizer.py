"""Incremental detokenization: prompt text plus output text equals the decoded token sequence."""

import os
import re
from collections.abc import Iterable
from typing import Any

REPLACEMENT_CHARACTER = "\ufffd"
BYTE_FALLBACK_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")


class IncrementalDetokenizer:
    """Converts one request's output tokens to text as they arrive. Special tokens have no text.

    A token's text depends on its neighbors: SentencePiece drops a leading space, and a character can span several
    tokens. New tokens are therefore decoded after a context of earlier ones, whose text is then removed.
    """

    def __init__(self, tokenizer: Any, prompt_tokens: Iterable[int]) -> None:
        self._tokenizer = tokenizer
        self._pending_tokens: list[int] = []
        self._set_context(list(map(int, prompt_tokens)))
        self._returned_length = 0
        self.text_length = 0  # the output's complete characters, including those that `push` has not returned yet

    def push(self, new_tokens: Iterable[int], finished: bool) -> str:
        """Return the text that `new_tokens` complete. With `finished`, also return incomplete characters."""
        self._pending_tokens += [token for token in map(int, new_tokens) if self._has_text(token)]
        if not self._pending_tokens:
            return ""
        text = self._decode(self._context_tokens + self._pending_tokens)
        # The prefix is shorter than the context's text only if the prompt ends inside a character.
        prefix_length = len(os.path.commonprefix([self._context_text, text]))  # noqa: RUF071
        new_text = text[prefix_length:]
        if not finished and self._may_change(text):
            pending_length = len(new_text.rstrip(REPLACEMENT_CHARACTER))
            self.text_length = max(self.text_length, self._returned_length + pending_length)
            return ""
        self._set_context(self._pending_tokens)
        self._pending_tokens = []
        self._returned_length += len(new_text)
        self.text_length = self._returned_length
        return new_text

    def _set_context(self, tokens: list[int]) -> None:
        self._context_tokens = tokens
        self._context_text = self._decode(tokens)

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _has_text(self, token: int) -> bool:
        """False for a special token, and for an id in the padding of the model's vocabulary."""
        return bool(self._decode([token, token]))

    def _may_change(self, text: str) -> bool:
        """Whether a later token can change the end of `text`. Consecutive byte tokens are decoded as a unit."""
        last_token = self._tokenizer.convert_ids_to_tokens(self._pending_tokens[-1])
        return text.endswith(REPLACEMENT_CHARACTER) or bool(BYTE_FALLBACK_TOKEN.fullmatch(last_token))
