"""Validation of token sequences against a model's vocabulary and context length."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from octavo.errors import InputError


class ModelLimits(NamedTuple):
    vocab_size: int
    max_model_len: int

    def check(self, tokens: Sequence[int], max_new_tokens: int = 0) -> None:
        """Raise `InputError` unless the model can take `tokens` and generate `max_new_tokens` more."""
        if len(tokens) == 0:
            raise InputError("the prompt has no tokens")
        if len(tokens) > self.max_model_len:
            raise InputError(f"prompt length ({len(tokens)}) exceeds the model's context length ({self.max_model_len})")
        if len(tokens) + max_new_tokens > self.max_model_len:
            raise InputError(
                f"prompt length ({len(tokens)}) + max_new_tokens ({max_new_tokens}) exceeds the model's context length "
                f"({self.max_model_len}); shorten the prompt or lower --max-new-tokens"
            )
        token_ids = np.asarray(tokens)
        if token_ids.ndim != 1 or token_ids.dtype.kind not in "iu":
            raise InputError(f"token ids must be a flat sequence of integers, got {token_ids.dtype} {token_ids.shape}")
        invalid_ids = token_ids[(token_ids < 0) | (token_ids >= self.vocab_size)]
        if len(invalid_ids) > 0:
            raise InputError(f"token id {invalid_ids[0]} is outside the model's vocabulary of {self.vocab_size} tokens")
