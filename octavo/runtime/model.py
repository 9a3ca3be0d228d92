"""`Model`, the facade that `octavo.load` returns."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from octavo import defaults
from octavo.errors import InputError
from octavo.generators.engine import Engine, Output
from octavo.generators.generator import BatchingConfig, Generator
from octavo.generators.limits import ModelLimits
from octavo.generators.prompt_logits import LogitsChunk, ScoredSequence
from octavo.generators.sampling_params import SamplingParams
from octavo.generators.search import Decoding
from octavo.language.checkpoint import Checkpoint
from octavo.language.provenance import find_float_checkpoint, open_float_checkpoint
from octavo.ops.head import Head
from octavo.ops.step import CacheShape, Sample
from octavo.quant.artifact.artifact import Artifact
from octavo.quant.lowering.lower import Lowered
from octavo.runtime import engines, logprobs
from octavo.runtime.executable import ArtifactExecutable, Executable, FloatExecutable
from octavo.runtime.forward import run_forward
from octavo.runtime.logprobs import SequenceLogprobs
from octavo.runtime.model_info import ModelInfo
from octavo.runtime.prompts import Prompt, Prompts, tokenize_prompts
from octavo.utils.device import get_device_name


class GenerateResult(ModelInfo):
    outputs: list[engines.Completion]


class Model:
    """A float model, an artifact or an exported program on a device."""

    def __init__(self, executable: Executable) -> None:
        self._executable = executable
        self.device = executable.device
        self.dtype = executable.dtype
        self.qlevel = executable.qlevel  # None for a float model
        self.artifact = executable.artifact  # None for a float model, and without tensors for a program
        self.is_quantized = executable.artifact is not None
        self.is_causal = executable.checkpoint.model.is_causal
        self.limits: ModelLimits = executable.limits

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, *, device: torch.device, dtype: torch.dtype) -> "Model":
        return cls(FloatExecutable(checkpoint, device, dtype))

    @classmethod
    def from_artifact(
        cls,
        checkpoint: Checkpoint,
        artifact: Artifact,
        *,
        qlevel: int = defaults.QLEVEL,
        device: torch.device,
        dtype: torch.dtype,
        compile: bool | None = None,
    ) -> "Model":
        """Combine the config and tokenizer of `checkpoint` with the weights and qparams of `artifact`."""
        return cls(ArtifactExecutable(checkpoint, artifact, qlevel=qlevel, device=device, dtype=dtype, compile=compile))

    @property
    def checkpoint(self) -> Checkpoint:
        return self._executable.checkpoint

    @property
    def lowered(self) -> Lowered:
        return self._executable.lowered

    @property
    def graph(self) -> fx.GraphModule:
        """The lowered graph, never compiled."""
        return self.lowered.graph

    @property
    def engine_graph(self) -> fx.GraphModule:
        """The graph that engines run: `graph`, or on a CPU its compiled form."""
        return self._executable.engine_graph

    @property
    def cache_shape(self) -> CacheShape:
        return self._executable.cache_shape

    @property
    def fingerprint(self) -> str:
        """A hash of all weight bytes, the config, the schemes and the qparams."""
        return self._executable.fingerprint

    def describe(self, *, uses_engine: bool = True) -> ModelInfo:
        """Describe what an engine runs, compiling it if necessary, or with `uses_engine=False` what `graph` runs."""
        return ModelInfo(
            device=get_device_name(self.device),
            qlevel=self.qlevel,
            kernels=self._executable.classify_kernels(),
            compiled=uses_engine and self._executable.is_compiled,
            provenance=self._executable.get_provenance(),
        )

    def require_artifact(self) -> Artifact:
        return self._executable.require_artifact()

    def require_decoder(self) -> None:
        self._executable.require_decoder()

    def release_weights(self) -> None:
        """Lower the graph, then free the artifact's copy of the weights. Only their shapes and dtypes remain."""
        self._executable.release_weights()

    def load_float_checkpoint(self, against: Any = None) -> Checkpoint:
        """Return the verified float checkpoint of this artifact: `against`, or the one in its provenance."""
        provenance = self.require_artifact().provenance
        if against is None:
            return find_float_checkpoint(provenance, self.checkpoint.name)
        source = against.checkpoint if isinstance(against, Model) else against
        return open_float_checkpoint(source, provenance, self.checkpoint.name)

    def tokenize(self, prompt: Prompt) -> list[int]:
        token_lists = tokenize_prompts(self.checkpoint, prompt)
        if len(token_lists) != 1:
            raise InputError(f"expected one prompt, got {len(token_lists)}")
        return token_lists[0]

    def compute_logits(
        self, tokens: Sequence[int], graph: Callable[..., Tensor] | None = None, decoded: int = 0
    ) -> Tensor:
        """Return every position's float32 logits from `graph`, by default the model's own.

        The last `decoded` tokens of a decoder run as decode steps, and the others as a prefill.
        """
        return run_forward(graph or self.graph, self.lowered.cache, tokens, self.device, decoded)

    def iter_heads(self, tokens: Sequence[int]) -> Iterator[Head]:
        """Yield a decoder's predictions for `tokens` in chunks, as operands of the losses in `ops.loss`."""
        return self._executable.iter_heads(tokens)

    def iter_logits(self, sequences: Sequence[ScoredSequence]) -> Iterator[LogitsChunk]:
        """Yield, in chunks, the logits of `engine_graph` that predict each sequence's tokens from its `start` on."""
        return logprobs.iter_logits(self._executable, sequences)

    def compute_logprobs(self, sequences: Sequence[ScoredSequence], num_top: int = 0) -> list[SequenceLogprobs]:
        """Score each sequence's tokens from its `start` on, with the `num_top` most likely alternatives."""
        return logprobs.compute_logprobs(self._executable, sequences, num_top)

    def create_engine(self, samples: Sequence[Sample], decoding: Decoding | None, batching: BatchingConfig) -> Engine:
        """Create an engine sized for `samples`: an encoder if `decoding` is None, else a generator without text."""
        if decoding is None:
            return engines.create_encoder(self._executable, batching)
        max_prompt_length = max(len(sample.tokens) for sample in samples)
        return engines.create_generator(self._executable, decoding, batching, max_prompt_length, detokenize=False)

    def generator(
        self, decoding: Decoding, batching: BatchingConfig | None = None, longest_prompt: int | None = None
    ) -> Generator:
        """Create a generator for prompts of up to `longest_prompt` tokens, by default the context length."""
        batching = batching or BatchingConfig()
        return engines.create_generator(self._executable, decoding, batching, longest_prompt, detokenize=True)

    def stream(
        self,
        prompts: Prompts,
        *,
        max_new_tokens: int = defaults.MAX_NEW_TOKENS,
        min_new_tokens: int = 0,
        stop_ids: Sequence[int] | None = None,
        chat: bool = False,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        logprobs: int | None = None,
        beams: int = 1,
        length_penalty: float = 1.0,
        early_stopping: bool | str = False,
        cache: str = defaults.CACHE,
        cache_tokens: int | None = None,
        sequences: int | None = None,
        step_tokens: int | None = None,
    ) -> Iterator[Output]:
        """Yield new tokens and their text as they are generated. An output's `key` is its prompt's index.

        The options are the fields of `Decoding`, `SamplingParams` and `BatchingConfig`. `stop_ids` defaults to the
        model's. With `chat`, a text prompt is one user message.
        """
        sampling = SamplingParams(
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            repetition_penalty=repetition_penalty,
            seed=seed,
            stop=() if stop is None else stop,
            logprobs=logprobs,
        )
        decoding = Decoding(
            max_new_tokens=max_new_tokens,
            min_new_tokens=min_new_tokens,
            stop_ids=self.checkpoint.stop_ids if stop_ids is None else stop_ids,
            beams=beams,
            length_penalty=length_penalty,
            early_stopping=early_stopping,
            sampling=sampling,
        )
        batching = BatchingConfig(cache=cache, cache_tokens=cache_tokens, sequences=sequences, step_tokens=step_tokens)
        self.require_decoder()
        return engines.stream_outputs(
            self._executable, tokenize_prompts(self.checkpoint, prompts, chat=chat), decoding, batching
        )

    def generate(
        self,
        prompts: Prompts,
        *,
        max_new_tokens: int = defaults.MAX_NEW_TOKENS,
        min_new_tokens: int = 0,
        stop_ids: Sequence[int] | None = None,
        chat: bool = False,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        logprobs: int | None = None,
        beams: int = 1,
        length_penalty: float = 1.0,
        early_stopping: bool | str = False,
        cache: str = defaults.CACHE,
        cache_tokens: int | None = None,
        sequences: int | None = None,
        step_tokens: int | None = None,
    ) -> GenerateResult:
        """Return the completion of each prompt. The options are those of `stream`."""
        self.require_decoder()
        self.checkpoint.tokenizer_loader.load()  # the result includes text, so fail before generating
        token_lists = tokenize_prompts(self.checkpoint, prompts, chat=chat)
        outputs = self.stream(
            token_lists,
            max_new_tokens=max_new_tokens,
            min_new_tokens=min_new_tokens,
            stop_ids=stop_ids,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            repetition_penalty=repetition_penalty,
            seed=seed,
            stop=stop,
            logprobs=logprobs,
            beams=beams,
            length_penalty=length_penalty,
            early_stopping=early_stopping,
            cache=cache,
            cache_tokens=cache_tokens,
            sequences=sequences,
            step_tokens=step_tokens,
        )
        return {"outputs": engines.collect_completions(outputs, len(token_lists)), **self.describe()}
