"""The request bodies of OpenAI's API. A field that is not declared here is rejected by name."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from octavo.generators.sampling_params import MAX_TOP_LOGPROBS, SamplingParams

MAX_CHOICES = 128
DEFAULT_COMPLETION_TOKENS = 16
SEED_MODULUS = 2**64  # the API's seeds are signed

TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Zero = Annotated[float, Field(ge=0, le=0)]  # for an option that clients send, and that is supported only when off


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def drop_null_fields(cls, fields: Any) -> Any:
        """The API treats null as an omitted field."""
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


class StreamOptions(_Body):
    include_usage: bool = False


class GenerationRequest(_Body):
    model: str | None = None  # the server has one model, and answers to any name
    user: str | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = Field(0, ge=-1)  # -1 keeps every token, as in vLLM
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: str | list[str] = []
    frequency_penalty: Zero = 0
    presence_penalty: Zero = 0
    logit_bias: dict[str, float] = Field({}, max_length=0)

    def get_sampling_params(self, choice_index: int, num_top_logprobs: int | None) -> SamplingParams:
        stop_strings = [self.stop] if isinstance(self.stop, str) else self.stop
        return SamplingParams(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=max(self.top_k, 0),
            repetition_penalty=self.repetition_penalty,
            seed=None if self.seed is None else self.seed % SEED_MODULUS + choice_index * SEED_MODULUS,
            stop=[stop_string for stop_string in stop_strings if stop_string],
            logprobs=num_top_logprobs,
        )


class CompletionRequest(GenerationRequest):
    prompt: str | list[str] | list[int] | list[list[int]]
    max_tokens: int = Field(DEFAULT_COMPLETION_TOKENS, ge=0)
    echo: bool = False
    logprobs: TopLogprobs | None = None
    best_of: Literal[1] = 1


class TextPart(_Body):
    type: Literal["text"]
    text: str


class Message(_Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: str | None = None
    annotations: list[Any] = Field([], max_length=0)  # present when a client sends back an earlier response

    def to_template_input(self) -> dict[str, str]:
        content = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        message = {"role": "system" if self.role == "developer" else self.role, "content": content}
        return message | {"name": self.name} if self.name else message


class ChatRequest(GenerationRequest):
    messages: list[Message] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
