"""Log-probabilities of given tokens."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from octavo.errors import InputError
from octavo.generators.logprobs import TokenLogprobs
from octavo.generators.prompt_logits import LogitsChunk, ScoredSequence, iter_prompt_logits
from octavo.runtime.executable import Executable


class SequenceLogprobs(NamedTuple):
    tokens: list[TokenLogprobs]  # for each scored token
    is_greedy: bool  # whether greedy search would generate the scored tokens


def iter_logits(executable: Executable, sequences: Sequence[ScoredSequence]) -> Iterator[LogitsChunk]:
    cache_shape = executable.cache_shape
    # The last token is only predicted, so a sequence may exceed the context length by one.
    limits = executable.limits._replace(max_model_len=executable.limits.max_model_len + 1)
    for sequence in sequences:
        limits.check(sequence.tokens)
        if sequence.start < 1:
            raise InputError(f"the first token has no context to be predicted from; got start={sequence.start}")
    # With dynamic RoPE scaling, a prefix's keys depend on the length of its sequence.
    rope_parameters = getattr(executable.checkpoint.config, "rope_parameters", None) or {}
    share_prefixes = rope_parameters.get("rope_type") != "dynamic"
    return iter_prompt_logits(executable.engine_graph, cache_shape, sequences, executable.device, share_prefixes)


def compute_logprobs(
    executable: Executable, sequences: Sequence[ScoredSequence], num_top: int
) -> list[SequenceLogprobs]:
    token_logprobs: list[list[TokenLogprobs]] = [[] for _ in sequences]
    is_greedy = [True] * len(sequences)
    for index, start, logits in iter_logits(executable, sequences):
        targets = torch.tensor(sequences[index].tokens[start : start + len(logits)], device=logits.device)
        logprobs = logits.log_softmax(1, torch.float32)
        is_greedy[index] &= bool((logprobs.argmax(1) == targets).all())
        target_logprobs = logprobs.gather(1, targets[:, None])[:, 0]
        top = logprobs.topk(min(num_top, logprobs.shape[1]))
        for logprob, top_tokens, top_values in zip(target_logprobs.tolist(), top.indices.tolist(), top.values.tolist()):
            token_logprobs[index].append(TokenLogprobs(logprob, dict(zip(top_tokens, top_values))))
    return list(map(SequenceLogprobs, token_logprobs, is_greedy))
