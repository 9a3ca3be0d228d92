"""An lm-eval model backed by Octavo. Tokenization and truncation follow lm-eval's `hf` backend."""

import itertools
from typing import Any, NamedTuple

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from octavo.errors import InputError
from octavo.generators.generator import BatchingConfig
from octavo.generators.prompt_logits import ScoredSequence
from octavo.generators.sampling_params import SamplingParams
from octavo.generators.search import Decoding
from octavo.ops.step import Sample
from octavo.runtime.engines import collect_completions
from octavo.runtime.model import Model
from octavo.utils.logging import track_progress

DEFAULT_MAX_NEW_TOKENS = 256
SEQUENCES_PER_CALL = 1024  # bounds the memory of the per-token results, and sets the progress granularity
GENERATION_KEYS = {"until", "max_gen_toks", "do_sample", "temperature", "top_p", "top_k", "repetition_penalty"}

TokenPair = tuple[list[int], list[int]]  # context, continuation


class _GenerationRequest(NamedTuple):
    prompt_tokens: list[int]
    max_new_tokens: int
    sampling: SamplingParams


class OctavoLM(TemplateLM):
    """Pass an instance to `lm_eval.simple_evaluate` as `model`."""

    def __init__(self, model: Model, batching: BatchingConfig | None = None) -> None:
        super().__init__()
        model.require_decoder()
        self.model = model
        self.tokenizer = model.checkpoint.tokenizer
        self.max_length = model.limits.max_model_len
        self._batching = batching
        added_tokens = self.tokenizer.added_tokens_decoder
        self._special_ids = {token_id for token_id, token in added_tokens.items() if token.special}

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        bos_token_id = self.tokenizer.bos_token_id
        return self.eot_token_id if bos_token_id is None else bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return self.model.checkpoint.public_name.replace("/", "__")

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **options: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self.tokenizer.decode(self.prefix_token_id))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def _loglikelihood_tokens(self, requests: list[Any], **options: Any) -> list[tuple[float, bool]]:
        return self._score_pairs([(context, continuation) for _, context, continuation in requests])

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        document_windows = [self._split_into_windows(request.args[0]) for request in requests]
        scores = iter(self._score_pairs([window for windows in document_windows for window in windows]))
        return [sum(logprob for logprob, _ in itertools.islice(scores, len(windows))) for windows in document_windows]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        parsed_requests = [self._parse_generation(*request.args, seed=index) for index, request in enumerate(requests)]
        if not parsed_requests:
            return []
        decoding = Decoding(
            max_new_tokens=max(request.max_new_tokens for request in parsed_requests),
            stop_ids=list({*self.model.checkpoint.stop_ids, self.eot_token_id} - {None}),
        )
        longest_prompt = max(len(request.prompt_tokens) for request in parsed_requests)
        generator = self.model.generator(decoding, self._batching, longest_prompt)
        for index, request in enumerate(parsed_requests):
            generator.submit(index, Sample(request.prompt_tokens), request.max_new_tokens, request.sampling)
        completions = collect_completions(generator.stream([]), len(parsed_requests))
        return [
            self._decode_output(completion["tokens"], list(request.sampling.stop))
            for completion, request in zip(completions, parsed_requests)
        ]

    def _decode_output(self, tokens: list[int], stop_strings: list[str]) -> str:
        """Return the text before the first stop string."""
        # A stop string may be a special token, such as `<|im_end|>`, which the decoded text omits.
        special_ids = self._special_ids.intersection(tokens)
        stop_ids = {token_id for token_id in special_ids if self.tokenizer.decode(token_id) in stop_strings}
        output_tokens = list(itertools.takewhile(lambda token_id: token_id not in stop_ids, tokens))
        # `hf` decodes the output without its prompt, which drops a SentencePiece model's leading space.
        text = self.tokenizer.decode(output_tokens, skip_special_tokens=True)
        return postprocess_generated_text(text, stop_strings, None)

    def _split_into_windows(self, text: str) -> list[TokenPair]:
        windows = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, context_len=1)
        return list(map(make_disjoint_window, windows))

    def _score_pairs(self, pairs: list[TokenPair]) -> list[tuple[float, bool]]:
        sequences = [self._truncate_context(context, continuation) for context, continuation in pairs]
        scores = []
        for start in track_progress(range(0, len(sequences), SEQUENCES_PER_CALL), "scoring"):
            for result in self.model.compute_logprobs(sequences[start : start + SEQUENCES_PER_CALL]):
                scores.append((sum(token.logprob for token in result.tokens), result.is_greedy))
        return scores

    def _truncate_context(self, context: list[int], continuation: list[int]) -> ScoredSequence:
        if len(continuation) > self.max_length:
            raise InputError(
                f"a continuation of {len(continuation)} tokens exceeds the context length {self.max_length}"
            )
        tokens = [*context, *continuation][-(self.max_length + 1) :]
        return ScoredSequence(tokens, start=len(tokens) - len(continuation))

    def _parse_generation(self, context: str, generation_kwargs: dict[str, Any], *, seed: int) -> _GenerationRequest:
        options = normalize_gen_kwargs(generation_kwargs, DEFAULT_MAX_NEW_TOKENS)
        unsupported_keys = sorted(options.keys() - GENERATION_KEYS)
        if unsupported_keys:
            raise InputError(f"the task's generation_kwargs key {unsupported_keys[0]!r} is not supported")
        max_new_tokens = options["max_gen_toks"]
        if max_new_tokens >= self.max_length:
            raise InputError(
                f"the task's max_gen_toks ({max_new_tokens}) must be less than the context length ({self.max_length})"
            )
        sampling = SamplingParams(
            temperature=options.get("temperature", 1.0) if options["do_sample"] else 0.0,
            top_p=options.get("top_p", 1.0),
            top_k=options.get("top_k", 0),
            repetition_penalty=options.get("repetition_penalty", 1.0),
            seed=seed,
            stop=[stop_string for stop_string in options["until"] if stop_string],
        )
        prompt_tokens = self.tok_encode(context) or [self.prefix_token_id]
        return _GenerationRequest(prompt_tokens[-(self.max_length - max_new_tokens) :], max_new_tokens, sampling)
