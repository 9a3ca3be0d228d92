"""The three sources of a runnable graph: a float checkpoint, an artifact and an exported program."""

import functools
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import fx

from octavo.errors import InputError, require_choice
from octavo.generators.limits import ModelLimits
from octavo.generators.prompt_logits import run_teacher_forced
from octavo.language.checkpoint import Checkpoint
from octavo.language.provenance import find_float_checkpoint
from octavo.ops.head import Head
from octavo.ops.step import CacheShape
from octavo.quant.artifact.artifact import Artifact
from octavo.quant.export.pt2.program import Program
from octavo.quant.graph.tracing import trace
from octavo.quant.inductor.aoti_cache import CompilationError
from octavo.quant.lowering.levels import LEVELS
from octavo.quant.lowering.lower import Lowered, lower, uses_reference_attention
from octavo.quant.lowering.split_head import split_head
from octavo.quant.qparams import QParams
from octavo.runtime.compilation import compile_for_cpu, should_compile
from octavo.runtime.kernel_support import FLOAT_QLEVEL, classify_kernels, require_device_support
from octavo.runtime.model_info import Kernels, Provenance, select_provenance
from octavo.utils.hashing import hash_file, hash_value

logger = logging.getLogger(__name__)

# Config keys that record how a checkpoint was saved, and do not affect results.
METADATA_CONFIG_KEYS = frozenset({"_name_or_path", "architectures", "dtype", "transformers_version"})


class Executable(ABC):
    """A model's graph on one device. The graph is built on first use."""

    qlevel: int | None = None
    artifact: Artifact | None = None

    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        self.checkpoint = checkpoint
        self.device = device
        self.dtype = dtype

    @abstractmethod
    def _lower(self) -> Lowered: ...

    @abstractmethod
    def _hash_tensors(self) -> str:
        """Hash all weights, schemes and qparams."""

    @abstractmethod
    def classify_kernels(self) -> Kernels: ...

    @abstractmethod
    def get_provenance(self) -> Provenance: ...

    @abstractmethod
    def require_artifact(self) -> Artifact:
        """Return the artifact with its tensors, or raise `InputError`."""

    def release_weights(self) -> None:  # noqa: B027
        """Free the weights that the lowered graph does not share. Only an artifact has any."""

    def require_decoder(self) -> None:
        if not self.checkpoint.model.is_causal:
            raise InputError(f"{self.checkpoint.name} is an encoder, but this operation needs a causal language model")

    @functools.cached_property
    def lowered(self) -> Lowered:
        return self._lower()

    @property
    def engine_graph(self) -> fx.GraphModule:
        """The graph that generators and encoders run."""
        return self.lowered.graph

    @property
    def is_compiled(self) -> bool:
        """Whether `engine_graph` is compiled."""
        return False

    @property
    def cache_shape(self) -> CacheShape:
        self.require_decoder()
        assert self.lowered.cache is not None
        return self.lowered.cache

    @property
    def limits(self) -> ModelLimits:
        return ModelLimits(self.checkpoint.config.vocab_size, self.checkpoint.max_model_len)

    @functools.cached_property
    def fingerprint(self) -> str:
        config = self.checkpoint.config.to_dict()
        settings = {key: value for key, value in config.items() if key not in METADATA_CONFIG_KEYS}
        return hash_value([self._hash_tensors(), settings])

    def iter_heads(self, tokens: Sequence[int]) -> Iterator[Head]:
        """Yield the LM head's operands for each chunk of `tokens`."""
        cache_shape = self.cache_shape
        for operands in run_teacher_forced(self._graph_without_head, cache_shape, tokens, self.device):
            yield Head(*operands)

    @functools.cached_property
    def _graph_without_head(self) -> fx.GraphModule:
        return split_head(self.lowered.graph)


class FloatExecutable(Executable):
    def _lower(self) -> Lowered:
        traced = trace(self.checkpoint.model)
        return lower(traced, self.checkpoint.weights, QParams(), FLOAT_QLEVEL, self.device, self.dtype)

    def _hash_tensors(self) -> str:
        return self.checkpoint.fingerprint

    def classify_kernels(self) -> Kernels:
        return "float"

    def get_provenance(self) -> Provenance:
        return select_provenance({"model": self.checkpoint.public_name, "revision": self.checkpoint.revision})

    def require_artifact(self) -> Artifact:
        raise InputError(f"{self.checkpoint.name} is a float model, not an artifact; run `octavo calibrate` first")


class QuantizedExecutable(Executable):
    """What an artifact and an exported program have in common."""

    qlevel: int
    artifact: Artifact

    def __init__(
        self, checkpoint: Checkpoint, artifact: Artifact, qlevel: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        require_choice("qlevel", qlevel, LEVELS)
        super().__init__(checkpoint, device, dtype)
        self.artifact = artifact
        self.qlevel = qlevel

    def classify_kernels(self) -> Kernels:
        qparams = self.artifact.qparams
        kernels = classify_kernels(qparams, self.qlevel, self.device)
        if kernels == "real" and qparams.attentions and self._uses_reference_attention():
            return "simulated"
        return kernels

    def _uses_reference_attention(self) -> bool:
        is_gpu = self.device.type == "cuda"
        return is_gpu and uses_reference_attention(trace(self.checkpoint.model), self.artifact.qparams)

    def get_provenance(self) -> Provenance:
        return select_provenance(self.artifact.public_provenance)


class ArtifactExecutable(QuantizedExecutable):
    """An artifact lowered to one qlevel. `checkpoint` supplies only the config and the tokenizer."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        artifact: Artifact,
        *,
        qlevel: int,
        device: torch.device,
        dtype: torch.dtype,
        compile: bool | None,
    ) -> None:
        super().__init__(_attach_weights(checkpoint, artifact), artifact, qlevel, device, dtype)
        self._requires_compilation = bool(compile)
        self._should_compile = should_compile(checkpoint.model, artifact.qparams, qlevel, device, requested=compile)

    def _lower(self) -> Lowered:
        qparams = self.artifact.qparams
        require_device_support(qparams, self.qlevel, self.device)
        checkpoint = self.checkpoint
        if self.qlevel == FLOAT_QLEVEL:
            checkpoint = find_float_checkpoint(self.artifact.provenance, self.checkpoint.name)
        return lower(trace(self.checkpoint.model), checkpoint.weights, qparams, self.qlevel, self.device, self.dtype)

    def _hash_tensors(self) -> str:
        return self.artifact.content_hash

    def require_artifact(self) -> Artifact:
        return self.artifact

    @functools.cached_property
    def engine_graph(self) -> fx.GraphModule:
        if not self._should_compile:
            return self.lowered.graph
        try:
            return compile_for_cpu(self.lowered)
        except CompilationError as error:
            if self._requires_compilation:
                raise InputError(str(error)) from error
            logger.warning("running uncompiled, which is slower: %s", error)
            return self.lowered.graph

    @property
    def is_compiled(self) -> bool:
        return self._should_compile and self.engine_graph is not self.lowered.graph

    def release_weights(self) -> None:
        """Lower the graph, which copies most weights into fused tensors, then free the artifact's own."""
        _ = self.lowered
        self.artifact.weights = {name: weight.to("meta") for name, weight in self.artifact.weights.items()}
        self.checkpoint = _attach_weights(self.checkpoint, self.artifact)


class ProgramExecutable(QuantizedExecutable):
    """A `.pt2` export. Its `artifact` has the schemes and the provenance, but no tensors."""

    def __init__(self, checkpoint: Checkpoint, program: Program, device: torch.device) -> None:
        super().__init__(checkpoint, program.source, program.qlevel, device, program.dtype)
        self._program = program

    def _lower(self) -> Lowered:
        require_device_support(self.artifact.qparams, self.qlevel, self.device)
        lowered = self._program.load_graph(self.device)
        return lowered._replace(needs_host=lowered.needs_host or self._uses_reference_attention())

    def _hash_tensors(self) -> str:
        # The fingerprint in a manifest of 0.3.0 covers only a sample of the weights.
        return hash_value([hash_file(path) for path in sorted(Path(self.checkpoint.name).glob("*.pt2"))])

    def require_artifact(self) -> Artifact:
        raise InputError(f"{self.checkpoint.name} is an exported program; pass the artifact that it was exported from")

    @property
    def limits(self) -> ModelLimits:
        limits = super().limits
        bucket = self._program.bucket
        if bucket is None:
            return limits
        max_bucket_len = bucket.context if self.checkpoint.model.is_causal else bucket.tokens
        return limits._replace(max_model_len=min(limits.max_model_len, max_bucket_len))

    def iter_heads(self, tokens: Sequence[int]) -> Iterator[Head]:
        """Yield each chunk's logits as a `Head` without a weight, since a program's graph cannot be split."""
        for logits in run_teacher_forced(self.lowered.graph, self.cache_shape, tokens, self.device):
            yield Head(logits, None)


def _attach_weights(checkpoint: Checkpoint, artifact: Artifact) -> Checkpoint:
    quantized_shapes = {}
    for module_name, scheme in artifact.qparams.linears.items():
        name = f"{module_name}.weight"
        if name in artifact.weights:
            quantized_shapes[name] = torch.Size(scheme.number_format.get_unpacked_shape(artifact.weights[name].shape))
    return checkpoint.with_weights(artifact.weights, quantized_shapes)
