"""The base class, layers and config checks that all architectures share."""

from collections.abc import Sequence
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from octavo import ops
from octavo.errors import InputError
from octavo.language.pooling import Pooling

# Next-token logits, answer start and end logits, class logits, or a sentence embedding.
OutputType = Literal["tokens", "span", "classes", "embedding"]

# transformers' activation names, mapped to those of `ops.activation`.
ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_accurate": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}


class Network(nn.Module):
    """A model that maps a `Batch` to one row per `Batch.outputs` entry. Parameter names equal the checkpoint's."""

    head_name: ClassVar[str]  # the last linear layer, or "" if the model returns hidden states
    embedding_name: ClassVar[str]  # the token embedding
    is_causal: ClassVar[bool]
    output_type: ClassVar[OutputType] = "tokens"
    has_sliding_window: ClassVar[bool] = False  # whether the config's `sliding_window` and `layer_types` are applied
    # Regular expressions for the ends of the names of checkpoint tensors that do not affect the logits.
    ignored_tensors: ClassVar[tuple[str, ...]] = ()
    pooling: Pooling | None = None  # None if each token has its own output

    @classmethod
    def get_max_model_len(cls, config: PreTrainedConfig) -> int:
        return config.max_position_embeddings

    def pool(self, outputs: Tensor) -> Tensor:
        """Reduce one sequence's `[num_tokens, width]` outputs to one row, if the model has a `pooling`."""
        if self.pooling is None:
            return outputs
        return self.pooling.apply_masked(outputs[None], mask=outputs.new_ones(1, len(outputs)))

    @property
    def head_weight_name(self) -> str:
        return f"{self.head_name}.weight"

    @property
    def embedding_weight_name(self) -> str:
        return f"{self.embedding_name}.weight"

    @property
    def base_model_prefix(self) -> str:
        """The prefix, such as `model.`, that tensor names lack in a checkpoint of transformers' base class."""
        return self.embedding_name.partition(".")[0] + "."


class Norm(nn.Module):
    """LayerNorm or RMSNorm over the last dimension of `[num_tokens, hidden_size]`."""

    def __init__(self, hidden_size: int, eps: float, is_layer_norm: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(hidden_size))
        self.bias = nn.Parameter(torch.zeros(hidden_size)) if is_layer_norm else None
        self.eps = eps
        self.is_layer_norm = is_layer_norm

    def forward(self, hidden_states: Tensor) -> Tensor:
        return ops.norm(hidden_states, self.weight, self.bias, self.eps, self.is_layer_norm)


def require_supported(key: str, value: object, supported_values: Sequence[object]) -> None:
    """Reject a config whose `key` has a value that is not implemented."""
    if value not in supported_values:
        supported = ", ".join(map(repr, supported_values))
        raise InputError(f"the config sets {key} to {value!r}, which is not implemented; supported: {supported}")


def require_multiple(key: str, value: int, divisor_key: str, divisor: int) -> None:
    """Reject a config whose `key` is not a positive multiple of its `divisor_key`."""
    if value <= 0 or divisor <= 0 or value % divisor:
        raise InputError(f"the config's {key} ({value}) must be a positive multiple of {divisor_key} ({divisor})")


def resolve_activation(key: str, name: str) -> str:
    """Return the `ops.activation` name for the activation that the config's `key` names."""
    require_supported(key, name, list(ACTIVATIONS))
    return ACTIVATIONS[name]
