"""Construction of generators and encoders for an executable, and generation for a fixed list of prompts."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NotRequired, TypedDict

from torch import fx

from octavo.generators.encoder import Encoder
from octavo.generators.engine import Output
from octavo.generators.generator import BatchingConfig, Generator, get_default_max_sequences
from octavo.generators.search import Decoding, FinishReason
from octavo.ops.step import Sample
from octavo.runtime.executable import Executable
from octavo.utils.device import disable_malloc_trim
from octavo.utils.logging import track_progress


class Completion(TypedDict):
    tokens: list[int]
    text: str  # what `tokens` add to the prompt's text, up to a stop string
    finish_reason: FinishReason | None
    logprobs: NotRequired[list[float]]  # of each token
    top_logprobs: NotRequired[list[dict[str, float]]]  # of each position's most likely token ids, as JSON keys


def create_encoder(executable: Executable, batching: BatchingConfig) -> Encoder:
    return Encoder(
        _prepare_engine_graph(executable),
        executable.limits,
        executable.device,
        batching.step_tokens,
        pool=executable.checkpoint.model.pool,
        use_cuda_graphs=not executable.lowered.needs_host,
    )


def create_generator(
    executable: Executable,
    decoding: Decoding,
    batching: BatchingConfig,
    max_prompt_length: int | None,
    *,
    detokenize: bool,
) -> Generator:
    """Create a generator. With `detokenize`, its outputs have text if the checkpoint has a tokenizer."""
    executable.require_decoder()
    limits = executable.limits
    if max_prompt_length is not None:
        max_sequence_length = max_prompt_length + decoding.max_new_tokens
        limits = limits._replace(max_model_len=min(limits.max_model_len, max_sequence_length))
    tokenizer_loader = executable.checkpoint.tokenizer_loader
    tokenizer = tokenizer_loader.load() if detokenize and tokenizer_loader.is_available else None
    return Generator(
        _prepare_engine_graph(executable),
        executable.cache_shape,
        limits,
        decoding,
        batching,
        executable.device,
        tokenizer=tokenizer,
        use_cuda_graphs=not executable.lowered.needs_host,
    )


def stream_outputs(
    executable: Executable, token_lists: Sequence[Sequence[int]], decoding: Decoding, batching: BatchingConfig
) -> Iterator[Output]:
    """Validate all prompts, then run them on a generator that is no larger than they need."""
    for tokens in token_lists:
        executable.limits.check(tokens, decoding.max_new_tokens)
    if batching.sequences is None:
        max_sequences = min(get_default_max_sequences(executable.device, decoding.beams), len(token_lists))
        batching = dataclasses.replace(batching, sequences=max_sequences)
    generator = create_generator(executable, decoding, batching, max(map(len, token_lists)), detokenize=True)
    return generator.stream([Sample(tokens) for tokens in token_lists])


def collect_completions(outputs: Iterator[Output], prompt_count: int) -> list[Completion]:
    """Concatenate the outputs of each prompt, showing the progress in finished prompts."""
    completions = [Completion(tokens=[], text="", finish_reason=None) for _ in range(prompt_count)]
    for _ in track_progress(range(prompt_count), "generating", prompt_count):
        for output in outputs:
            _append_output(completions[output.key], output)
            if output.finished:
                break
    return completions


def _append_output(completion: Completion, output: Output) -> None:
    completion["tokens"] += output.values.tolist()
    completion["text"] += output.text
    completion["finish_reason"] = output.finish_reason
    if output.logprobs is not None:
        top_logprobs = {str(token): logprob for token, logprob in output.logprobs.top_logprobs.items()}
        completion.setdefault("logprobs", []).append(output.logprobs.logprob)
        completion.setdefault("top_logprobs", []).append(top_logprobs)


def _prepare_engine_graph(executable: Executable) -> fx.GraphModule:
    if executable.device.type == "cpu":
        disable_malloc_trim()
    return executable.engine_graph
