"""The sampling options of one request."""

from collections.abc import Sequence
from dataclasses import dataclass

from octavo.errors import InputError, require_finite_numbers, require_integers, require_positive

MAX_TOP_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_STRING_CHARACTERS = 1000


@dataclass(frozen=True)
class SamplingParams:
    """The defaults give greedy search. The options have the semantics of transformers' logits processors."""

    temperature: float = 0.0  # 0 selects the most likely token
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    repetition_penalty: float = 1.0  # applies to the tokens of the prompt and the output
    seed: int | None = None  # with the prompt, determines the request's random numbers
    stop: Sequence[str] = ()  # the output text ends before the first of these strings
    logprobs: int | None = None  # report each token's log-probability, and this many most likely alternatives

    def __post_init__(self) -> None:
        require_finite_numbers(temperature=self.temperature)
        require_positive(top_p=self.top_p, repetition_penalty=self.repetition_penalty)
        require_integers(0, top_k=self.top_k, seed=self.seed, logprobs=self.logprobs)
        if self.temperature < 0:
            raise InputError(f"temperature must be at least 0, got {self.temperature}")
        if self.top_p > 1:
            raise InputError(f"top_p must be at most 1, got {self.top_p}")
        if self.logprobs is not None and self.logprobs > MAX_TOP_LOGPROBS:
            raise InputError(f"logprobs must be at most {MAX_TOP_LOGPROBS}, got {self.logprobs}")
        object.__setattr__(self, "stop", _validate_stop_strings(self.stop))

    @property
    def is_truncated(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1)


def _validate_stop_strings(stop: Sequence[str]) -> tuple[str, ...]:
    stop_strings = (stop,) if isinstance(stop, str) else tuple(stop)
    if len(stop_strings) > MAX_STOP_STRINGS:
        raise InputError(f"stop has {len(stop_strings)} strings, and the limit is {MAX_STOP_STRINGS}")
    for stop_string in stop_strings:
        if not isinstance(stop_string, str) or not 0 < len(stop_string) <= MAX_STOP_STRING_CHARACTERS:
            raise InputError(f"each stop string must have 1 to {MAX_STOP_STRING_CHARACTERS} characters")
    return stop_strings
