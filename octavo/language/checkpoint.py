"""A model's config, tokenizer and weights, from a directory, the hub or a transformers model in memory."""

import copy
import dataclasses
import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from octavo.errors import InputError
from octavo.language import sentence_transformers
from octavo.language.config import (
    GENERATION_CONFIG_FILE,
    QuantizationConfig,
    find_quantization_config,
    parse_config,
    parse_stop_ids,
    read_config,
    read_generation_config,
)
from octavo.language.fingerprint import compute_fingerprint, compute_sampled_fingerprint
from octavo.language.hub import ModelFiles, resolve_model_files
from octavo.language.layers import Network
from octavo.language.locations import record_location
from octavo.language.registry import Architecture, get_architecture
from octavo.language.tokenizer import TokenizerLoader
from octavo.language.weight_files import list_checkpoint_tensors
from octavo.language.weight_mapping import map_weights
from octavo.utils.output_file import write_json
from octavo.utils.safetensors_io import StreamedTensors, TensorSource, map_tensors
from octavo.utils.text_io import PathLike


@dataclass(eq=False, repr=False)
class Checkpoint:
    """The config is validated on construction. The tokenizer and the weights are fetched and validated on first use."""

    name: str  # the path or repository id, as the user gave it
    revision: str | None  # the commit of a hub repository
    architecture: Architecture
    config: Any  # transformers' config
    model: Network  # on the meta device
    generation_config: dict[str, Any]
    stop_ids: list[int]
    quantization_config: QuantizationConfig | None  # None unless the source declares quantized weights
    list_stored_tensors: Callable[[], Mapping[str, TensorSource]]  # under their stored names, not validated
    tokenizer_loader: TokenizerLoader
    quantized_shapes: Mapping[str, torch.Size] = field(default_factory=dict)

    @classmethod
    def open(cls, name: PathLike, tokenizer: Any = None, revision: str | None = None) -> "Checkpoint":
        """Open a directory or a hub repository. All files come from the commit that `revision` resolves to now."""
        files = resolve_model_files(name, revision)
        config = read_config(files) | _read_embedding_config(files)
        return cls.from_config(
            files.name,
            config,
            revision=files.commit,
            generation_config=read_generation_config(files, config),
            list_stored_tensors=lambda: list_checkpoint_tensors(files, config.get("transformers_weights")),
            tokenizer=tokenizer,
            get_model_files=lambda: files,
        )

    @classmethod
    def from_transformers(cls, model: Any, tokenizer: Any = None) -> "Checkpoint":
        """Wrap a transformers model, sharing its parameters' memory."""
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        if not isinstance(model, nn.Module) or not hasattr(model, "config"):
            raise InputError(f"model must be a repository id, a path or a transformers model, got {type(model)}")
        module: Any = model
        source_name = module.name_or_path
        name = source_name or type(module).__name__
        config = module.config.to_dict()
        if find_quantization_config(config) is not None:
            raise InputError(f"{name} has a quantization_config; pass its directory instead of the loaded model")
        weights = {key: parameter.detach() for key, parameter in module.named_parameters(remove_duplicate=False)}
        offloaded_names = [key for key, weight in weights.items() if weight.is_meta]
        if offloaded_names:
            raise InputError(f"{offloaded_names[0]} of {name} is on the meta device; pass the model's directory")
        generation_config = {}
        if module.can_generate():
            generation_config = json.loads(module.generation_config.to_json_string())
            generation_config["eos_token_id"] = module.generation_config.eos_token_id  # None is omitted above
        revision = getattr(module.config, "_commit_hash", None)
        # The stored label is that of the checkpoint that the model was initialized from.
        config["architectures"] = [_get_transformers_class_name(module)]
        if config["architectures"] == ["BertModel"] and source_name:  # its pooling is only in its source's files
            config |= _read_embedding_config(resolve_model_files(source_name, revision))
        return cls.from_config(
            name,
            config,
            revision=revision,
            generation_config=generation_config,
            list_stored_tensors=lambda: weights,
            tokenizer=tokenizer,
            get_model_files=lambda: resolve_model_files(source_name, revision) if source_name else None,
        )

    @classmethod
    def from_config(
        cls,
        name: str,
        config: Mapping[str, Any],
        *,
        revision: str | None = None,
        generation_config: Mapping[str, Any] | None = None,
        list_stored_tensors: Callable[[], Mapping[str, TensorSource]] = dict,
        tokenizer: Any = None,
        get_model_files: Callable[[], ModelFiles | None] = lambda: None,
    ) -> "Checkpoint":
        """Build a checkpoint from the contents of `config.json`. By default it has no weights or tokenizer."""
        architecture = get_architecture(config.get("model_type"), config)
        parsed_config = parse_config(config, architecture, name)
        try:
            with torch.device("meta"):
                model = architecture.model_class(parsed_config)
        except (ArithmeticError, KeyError, RuntimeError, TypeError) as error:
            raise InputError(f"the config of {name} is invalid: {error!r}") from error
        generation_config = dict(generation_config or {})
        return cls(
            name=name,
            revision=revision,
            architecture=architecture,
            config=parsed_config,
            model=model,
            generation_config=generation_config,
            stop_ids=parse_stop_ids(generation_config.get("eos_token_id", parsed_config.eos_token_id), name),
            quantization_config=find_quantization_config(config),
            list_stored_tensors=list_stored_tensors,
            tokenizer_loader=TokenizerLoader(tokenizer, get_model_files, parsed_config.vocab_size, name),
        )

    def with_weights(
        self, weights: Mapping[str, TensorSource], quantized_shapes: Mapping[str, torch.Size] | None = None
    ) -> "Checkpoint":
        """Return a copy with other weights. `quantized_shapes` has the unpacked shape of each quantized one."""
        return dataclasses.replace(
            self,
            quantization_config=None,
            list_stored_tensors=lambda: weights,
            quantized_shapes=quantized_shapes or {},
        )

    @property
    def public_name(self) -> str:
        """The repository id, or the base name of a local directory. Unlike `name`, it may be published."""
        path = Path(self.name)
        is_local = path.is_absolute() or path.is_dir()
        return path.resolve().name if is_local and self.revision is None else self.name

    @property
    def tokenizer(self) -> Any:
        return self.tokenizer_loader.load()

    @property
    def max_model_len(self) -> int:
        """The context length, including what RoPE scaling adds."""
        return self.model.get_max_model_len(self.config)

    @property
    def parameter_shapes(self) -> dict[str, torch.Size]:
        """The shape of each weight that a checkpoint with this config must store. A tied head is omitted."""
        shapes = {name: parameter.shape for name, parameter in self.model.named_parameters()}
        if self._allows_tied_head:
            del shapes[self.model.head_weight_name]
        return shapes

    @functools.cached_property
    def sources(self) -> dict[str, TensorSource]:
        """The unread source of every parameter and buffer. A tied head and the embedding are the same object."""
        labels = self.config.architectures or []
        is_other_class = bool(labels) and self.architecture.checkpoint_class not in labels
        parameters = map_weights(
            self.model,
            self.list_stored_tensors(),
            tie_word_embeddings=self._allows_tied_head,
            quantized_shapes=self.quantized_shapes,
            description=f"{self.name} (saved as {labels[0]})" if is_other_class else self.name,
        )
        return parameters | dict(self.model.named_buffers())

    @functools.cached_property
    def weights(self) -> dict[str, Tensor]:
        """Every parameter and buffer, memory-mapped where the file format allows it."""
        return map_tensors(self.sources)

    @property
    def streamed(self) -> Mapping[str, Tensor]:
        """The same tensors as `weights`, each read on access and not retained."""
        return StreamedTensors(self.sources)

    @property
    def has_tied_head(self) -> bool:
        """Whether the head's weight is the embedding tensor itself."""
        if not self._allows_tied_head:
            return False
        return self.sources[self.model.head_weight_name] is self.sources[self.model.embedding_weight_name]

    @property
    def _allows_tied_head(self) -> bool:
        return self.model.is_causal and bool(self.config.tie_word_embeddings)

    def select_stored_weights(
        self, changed: Mapping[str, Tensor], unchanged: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """Select the tensors that an artifact stores: all but the buffers and an unchanged tied head."""
        derived_names = {name for name, _ in self.model.named_buffers()}
        if self.has_tied_head:
            derived_names.add(self.model.head_weight_name)
        stored = {name: tensor for name, tensor in unchanged.items() if name not in derived_names}
        return stored | dict(changed)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of every weight value and of the RoPE frequencies, independent of the storage layout."""
        # Buffers are computed, and their last bits may depend on the platform's math library.
        buffers = {name: buffer.bfloat16() for name, buffer in self.model.named_buffers()}
        return compute_fingerprint(StreamedTensors(self.sources | buffers))

    def get_provenance(self) -> dict[str, Any]:
        """Return the identity that an artifact records, and index a local directory in the user's cache."""
        if self.revision is None and Path(self.name).is_dir():
            record_location(self.fingerprint, Path(self.name))
        return {"model": self.public_name, "revision": self.revision, "weights_hash": self.fingerprint}

    def matches_provenance(self, provenance: Mapping[str, Any]) -> bool:
        """Whether an artifact with `provenance`, from any release, was calibrated from these weights."""
        if "weights_hash" in provenance:
            return provenance["weights_hash"] == self.fingerprint
        return provenance.get("fingerprint") == compute_sampled_fingerprint(self.streamed)

    def save_without_weights(self, directory: Path) -> None:
        """Write the config, the tokenizer, and a decoder's generation config or an embedding model's pooling."""
        config = copy.deepcopy(self.config)
        config.architectures = [self.architecture.checkpoint_class]  # vLLM selects the model class by this label
        embedding_settings = vars(config).pop(sentence_transformers.CONFIG_KEY, None)
        config.save_pretrained(directory)
        if embedding_settings is not None:
            sentence_transformers.write_embedding_settings(embedding_settings, config.hidden_size, directory)
        self.tokenizer_loader.save(directory)
        if self.model.is_causal:
            write_json(directory / GENERATION_CONFIG_FILE, self.generation_config)


def _read_embedding_config(files: ModelFiles) -> dict[str, Any]:
    settings = sentence_transformers.read_embedding_settings(files)
    return {} if settings is None else {sentence_transformers.CONFIG_KEY: settings}


def _get_transformers_class_name(model: nn.Module) -> str:
    """Return the name of the model's class or, for a user's subclass, of the transformers class that it extends."""
    names = (base.__name__ for base in type(model).__mro__ if base.__module__.startswith("transformers."))
    return next(names, type(model).__name__)
