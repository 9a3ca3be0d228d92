"""The base class of decoder tasks: one prompt per row, scored with ROUGE."""

import functools
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from octavo.data import Field, Row
from octavo.errors import InputError, require_choice
from octavo.mlperf.metrics import rouge
from octavo.mlperf.metrics.scores import Scores
from octavo.mlperf.tasks.base import Task
from octavo.ops.step import Sample

RESPONSE_DTYPES = ("int32", "int64")


def _parse_stored_tokens(value: Any) -> list[int] | None:
    """Return None for anything but a list of integers, such as the text that a CSV export makes of one."""
    tokens = value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(tokens, list) and set(map(type, tokens)) == {int}:
        return tokens
    return None


# MLPerf's files include each prompt's token ids, which its rules require to be fed as stored.
STORED_TOKENS_FIELD = Field(("tok_input",), role="metadata", required=False, parse=_parse_stored_tokens)


class TextGenerationTask(Task):
    output_type = "tokens"
    max_prompt_tokens: ClassVar[int | None] = None  # longer prompts are truncated on the right

    @abstractmethod
    def format_prompt(self, row: Row) -> str:
        """Apply the benchmark's prompt template to `row`."""

    def encode_prompts(self, prompts: list[str]) -> list[list[int]]:
        return self.tokenizer(prompts, verbose=False)["input_ids"]

    @classmethod
    def get_fields(cls, columns: Mapping[str, str] | None) -> dict[str, Field]:
        """Leave `tok_input` unread if the user selects an input column."""
        if any(name in cls.fields and cls.fields[name].role == "input" for name in columns or {}):
            return cls.fields | {"tok_input": STORED_TOKENS_FIELD._replace(column_names=())}
        return cls.fields

    @classmethod
    def get_unavailable_metrics(cls) -> dict[str, str]:
        return rouge.get_unavailable_metrics()

    @functools.cached_property
    def samples(self) -> list[Sample]:
        prompts = [self.format_prompt(row) for row in self.rows]
        token_lists = [row["tok_input"] for row in self.rows]
        indices_to_encode = [
            index for index, prompt in enumerate(prompts) if not self._is_encoding_of(token_lists[index], prompt)
        ]
        if indices_to_encode:
            encoded_prompts = self.encode_prompts([prompts[index] for index in indices_to_encode])
            for index, tokens in zip(indices_to_encode, encoded_prompts):
                token_lists[index] = tokens
        return [Sample(tokens[: self.max_prompt_tokens]) for tokens in token_lists]

    @property
    def sample_count(self) -> int:
        return len(self.rows)  # scoring a log does not tokenize the prompts

    def score(self, responses: Sequence[bytes], dtype: str | None = None) -> Scores:
        completions = parse_token_ids(responses, dtype, self.vocab_size)
        predictions = self.tokenizer.batch_decode(completions, skip_special_tokens=True)
        return rouge.score_texts(predictions, self._get_references(), [len(tokens) for tokens in completions])

    def _is_encoding_of(self, tokens: list[int] | None, prompt: str) -> bool:
        """Return whether `tokens` are the whole of `prompt` for this tokenizer, apart from BOS and whitespace."""
        if tokens is None or min(tokens) < 0 or max(tokens) >= len(self.tokenizer):
            return False
        decoded_prompt = self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        return self._strip_bos_and_whitespace(decoded_prompt) == self._strip_bos_and_whitespace(prompt)

    def _strip_bos_and_whitespace(self, text: str) -> str:
        bos_token = self.tokenizer.bos_token or ""
        return "".join(text.split()).removeprefix(bos_token).removeprefix(bos_token)  # OpenOrca's prompts have two


def parse_token_ids(responses: Sequence[bytes], dtype: str | None, vocab_size: int) -> list[list[int]]:
    """Convert LoadGen responses to token ids. A log does not record its dtype, so `dtype=None` infers it."""
    is_int64 = all(map(_has_zero_high_words, responses))
    if dtype is None:
        dtype = "int64" if is_int64 else "int32"
    require_choice("dtype", dtype, RESPONSE_DTYPES)
    if is_int64 and dtype == "int32" and any(len(response) > np.dtype(np.int64).itemsize for response in responses):
        raise InputError("every second int32 of the log is zero, so its ids are int64; pass --dtype int64")

    completions = []
    for index, response in enumerate(responses):
        if len(response) % np.dtype(dtype).itemsize != 0:
            raise InputError(f"the response to sample {index} has {len(response)} bytes, not a whole number of {dtype}")
        tokens = np.frombuffer(response, dtype)
        invalid_tokens = tokens[(tokens < 0) | (tokens >= vocab_size)]
        if invalid_tokens.size > 0:
            raise InputError(
                f"the response to sample {index} has the token id {invalid_tokens[0]}, outside the vocabulary of "
                f"{vocab_size:,}; check --dtype and --tokenizer"
            )
        completions.append(tokens.tolist())
    return completions


def _has_zero_high_words(response: bytes) -> bool:
    """Return whether `response` can be int64 token ids, whose upper 32 bits are always zero."""
    return len(response) % np.dtype(np.int64).itemsize == 0 and not np.frombuffer(response, np.int32)[1::2].any()
