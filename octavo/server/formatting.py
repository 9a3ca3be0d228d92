"""The response bodies of OpenAI's completions and chat completions APIs."""

import math
import time
import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

from octavo.generators.detokenizer import IncrementalDetokenizer
from octavo.generators.logprobs import TokenLogprobs

MIN_LOGPROB = -9999.0  # JSON has no infinity

Json = dict[str, Any]


@dataclass
class ChoiceDelta:
    """A part of one choice: its echoed prompt, a new token, or everything so far."""

    index: int
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs | None] = field(default_factory=list)  # None for a prompt's first token
    finish_reason: str | None = None
    num_completion_tokens: int = 0

    def extend(self, delta: "ChoiceDelta") -> None:
        self.text += delta.text
        self.tokens += delta.tokens
        self.logprobs += delta.logprobs
        self.finish_reason = delta.finish_reason
        self.num_completion_tokens += delta.num_completion_tokens


class ResponseFormatter(ABC):
    """Formats the response to one request, whole or as stream chunks."""

    ID_PREFIX: ClassVar[str]
    RESPONSE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, model_name: str, tokenizer: Any, num_prompt_tokens: int) -> None:
        self._header = {"id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model_name}
        self._tokenizer = tokenizer
        self._num_prompt_tokens = num_prompt_tokens

    @abstractmethod
    def _format_content(self, delta: ChoiceDelta, is_chunk: bool) -> Json: ...

    @abstractmethod
    def _format_logprobs(self, delta: ChoiceDelta) -> Json: ...

    def format_response(self, choices: list[ChoiceDelta]) -> Json:
        return self._header | {
            "object": self.RESPONSE_OBJECT,
            "choices": [self._format_choice(choice, is_chunk=False) for choice in choices],
            "usage": self._format_usage(sum(choice.num_completion_tokens for choice in choices)),
        }

    def format_chunk(self, delta: ChoiceDelta) -> Json:
        return self._header | {"object": self.CHUNK_OBJECT, "choices": [self._format_choice(delta, is_chunk=True)]}

    def format_usage_chunk(self, num_completion_tokens: int) -> Json:
        usage = self._format_usage(num_completion_tokens)
        return self._header | {"object": self.CHUNK_OBJECT, "choices": [], "usage": usage}

    def _format_choice(self, delta: ChoiceDelta, is_chunk: bool) -> Json:
        return {
            "index": delta.index,
            **self._format_content(delta, is_chunk),
            "logprobs": self._format_logprobs(delta) if delta.logprobs else None,
            "finish_reason": delta.finish_reason,
        }

    def _format_usage(self, num_completion_tokens: int) -> Json:
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": num_completion_tokens,
            "total_tokens": self._num_prompt_tokens + num_completion_tokens,
        }

    def _decode_token(self, token: int) -> str:
        """Decode after a copy of the token, because SentencePiece drops the first token's leading space."""
        text = self._tokenizer.decode([token], clean_up_tokenization_spaces=False)
        return self._tokenizer.decode([token, token], clean_up_tokenization_spaces=False).removeprefix(text)


class CompletionFormatter(ResponseFormatter):
    ID_PREFIX = "cmpl"
    RESPONSE_OBJECT = "text_completion"
    CHUNK_OBJECT = "text_completion"

    def __init__(self, model_name: str, tokenizer: Any, num_prompt_tokens: int, contexts: list[list[int]]) -> None:
        """`contexts` holds the tokens that precede each choice's text: its prompt, or none if that is echoed."""
        super().__init__(model_name, tokenizer, num_prompt_tokens)
        self._contexts = contexts
        self._detokenizers: dict[int, IncrementalDetokenizer] = {}

    def _format_content(self, delta: ChoiceDelta, is_chunk: bool) -> Json:
        return {"text": delta.text}

    def _format_logprobs(self, delta: ChoiceDelta) -> Json:
        token_texts = list(map(self._decode_token, delta.tokens))
        return {
            "tokens": token_texts,
            "token_logprobs": [entry and _clamp_logprob(entry.logprob) for entry in delta.logprobs],
            "top_logprobs": [
                entry and self._format_top_logprobs(entry, text) for entry, text in zip(delta.logprobs, token_texts)
            ],
            "text_offset": self._compute_text_offsets(delta),
        }

    def _compute_text_offsets(self, delta: ChoiceDelta) -> list[int]:
        """Return each token's index in the choice's text, which omits special tokens and joins partial characters."""
        if delta.index not in self._detokenizers:
            self._detokenizers[delta.index] = IncrementalDetokenizer(self._tokenizer, self._contexts[delta.index])
        detokenizer = self._detokenizers[delta.index]
        text_offsets = []
        for token in delta.tokens:
            text_offsets.append(detokenizer.text_length)
            detokenizer.push([token], finished=False)
        return text_offsets

    def _format_top_logprobs(self, entry: TokenLogprobs, token_text: str) -> dict[str, float]:
        """Map the most likely tokens, and the chosen one, to their log-probabilities. Equal texts keep the highest."""
        top_logprobs: dict[str, float] = {}
        for token, logprob in entry.top_logprobs.items():
            top_logprobs.setdefault(self._decode_token(token), _clamp_logprob(logprob))
        top_logprobs.setdefault(token_text, _clamp_logprob(entry.logprob))
        return top_logprobs


class ChatFormatter(ResponseFormatter):
    ID_PREFIX = "chatcmpl"
    RESPONSE_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, model_name: str, tokenizer: Any, num_prompt_tokens: int) -> None:
        super().__init__(model_name, tokenizer, num_prompt_tokens)
        self._started_choices: set[int] = set()

    def _format_content(self, delta: ChoiceDelta, is_chunk: bool) -> Json:
        message = {"content": delta.text}
        if delta.index not in self._started_choices:  # clients concatenate the fields of a stream's chunks
            self._started_choices.add(delta.index)
            message["role"] = "assistant"
        return {"delta" if is_chunk else "message": message}

    def _format_logprobs(self, delta: ChoiceDelta) -> Json:
        content = []
        for token, entry in zip(delta.tokens, delta.logprobs):
            assert entry is not None
            alternatives = [self._format_token(*alternative) for alternative in entry.top_logprobs.items()]
            content.append(self._format_token(token, entry.logprob) | {"top_logprobs": alternatives})
        return {"content": content}

    def _format_token(self, token: int, logprob: float) -> Json:
        text = self._decode_token(token)
        is_partial_character = "\ufffd" in text
        text_bytes = None if is_partial_character else list(text.encode())
        return {"token": text, "logprob": _clamp_logprob(logprob), "bytes": text_bytes}


def _clamp_logprob(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else MIN_LOGPROB
