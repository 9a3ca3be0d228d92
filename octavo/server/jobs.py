"""One validated API request, as sequences for the engine and the deltas that they produce."""

import functools
from collections.abc import AsyncIterator
from dataclasses import dataclass
from http import HTTPStatus

from octavo.generators.prompt_logits import ScoredSequence
from octavo.runtime.model import Model
from octavo.runtime.prompts import tokenize_prompts
from octavo.server.async_engine import AsyncEngine, SequenceRequest, Submission
from octavo.server.errors import APIError
from octavo.server.formatting import ChatFormatter, ChoiceDelta, CompletionFormatter, ResponseFormatter
from octavo.server.protocol import ChatRequest, CompletionRequest, GenerationRequest


@dataclass
class Job:
    """Choice `i` belongs to prompt `i // request.n`."""

    request: GenerationRequest
    sequences: list[SequenceRequest]
    formatter: ResponseFormatter
    echo: bool = False


class JobFactory:
    def __init__(self, model: Model, engine: AsyncEngine, max_model_len: int) -> None:
        self.model_name = model.checkpoint.public_name
        self._max_model_len = max_model_len
        self._model = model
        self._engine = engine
        self._tokenizer = model.checkpoint.tokenizer

    def create_completion_job(self, request: CompletionRequest) -> Job:
        if request.max_tokens == 0 and not request.echo:
            raise APIError(HTTPStatus.BAD_REQUEST, "max_tokens may be 0 only with echo", "max_tokens")
        is_batch = isinstance(request.prompt, list) and not any(isinstance(item, int) for item in request.prompt)
        self._engine.require_capacity((len(request.prompt) if is_batch else 1) * request.n)
        prompts = tokenize_prompts(self._model.checkpoint, request.prompt)
        sequences = self._create_sequences(request, prompts, request.max_tokens, request.logprobs)
        contexts = [[] if request.echo else sequence.prompt_tokens for sequence in sequences]
        formatter = CompletionFormatter(self.model_name, self._tokenizer, sum(map(len, prompts)), contexts)
        return Job(request, sequences, formatter, echo=request.echo)

    def create_chat_job(self, request: ChatRequest) -> Job:
        if request.top_logprobs > 0 and not request.logprobs:
            raise APIError(HTTPStatus.BAD_REQUEST, "top_logprobs needs logprobs to be true", "top_logprobs")
        messages = [message.to_template_input() for message in request.messages]
        (prompt,) = tokenize_prompts(self._model.checkpoint, [messages])
        max_length = min(self._max_model_len, self._engine.generator.scheduler.capacity)
        max_new_tokens = request.max_completion_tokens or request.max_tokens or max(max_length - len(prompt), 1)
        num_top_logprobs = request.top_logprobs if request.logprobs else None
        sequences = self._create_sequences(request, [prompt], max_new_tokens, num_top_logprobs)
        return Job(request, sequences, ChatFormatter(self.model_name, self._tokenizer, len(prompt)))

    async def iter_deltas(self, job: Job, submission: Submission) -> AsyncIterator[ChoiceDelta]:
        if job.echo:
            for delta in await self._echo_prompts(job):
                yield delta
        if job.sequences[0].max_new_tokens == 0:
            return
        async for index, output in self._engine.generate(submission):
            yield ChoiceDelta(
                index=index,
                text=output.text,
                tokens=output.values.tolist(),
                logprobs=[] if output.logprobs is None else [output.logprobs],
                finish_reason=output.finish_reason,
                num_completion_tokens=len(output.values),
            )

    def _create_sequences(
        self, request: GenerationRequest, prompts: list[list[int]], max_new_tokens: int, num_top_logprobs: int | None
    ) -> list[SequenceRequest]:
        for prompt in prompts:
            if len(prompt) + max_new_tokens > self._max_model_len:
                raise APIError(
                    HTTPStatus.BAD_REQUEST,
                    f"prompt length ({len(prompt)}) + max_tokens ({max_new_tokens}) exceeds the server's "
                    f"max_model_len ({self._max_model_len}); shorten the prompt or lower max_tokens",
                )
            self._model.limits.check(prompt)
        choice_params = [request.get_sampling_params(index, num_top_logprobs) for index in range(request.n)]
        return [SequenceRequest(prompt, max_new_tokens, sampling) for prompt in prompts for sampling in choice_params]

    async def _echo_prompts(self, job: Job) -> list[ChoiceDelta]:
        deltas = []
        for index, sequence in enumerate(job.sequences):
            prompt = sequence.prompt_tokens
            text = self._tokenizer.decode(prompt, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            finish_reason = "length" if sequence.max_new_tokens == 0 else None
            deltas.append(ChoiceDelta(index, text, list(prompt), finish_reason=finish_reason))
        num_top = job.sequences[0].sampling.logprobs
        if num_top is not None:
            prompts = [ScoredSequence(sequence.prompt_tokens) for sequence in job.sequences[:: job.request.n]]
            score_prompts = functools.partial(self._model.compute_logprobs, prompts, num_top)
            scores = await self._engine.run_on_engine_thread(score_prompts)
            for delta in deltas:
                delta.logprobs = [None, *scores[delta.index // job.request.n].tokens]
        return deltas
