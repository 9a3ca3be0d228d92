"""Models with random weights, for Octavo and for transformers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import transformers

from octavo.language.checkpoint import Checkpoint
from octavo.language.registry import get_architecture
from octavo.ops.step import Sample
from octavo.perf.model_configs import ModelConfig
from octavo.runtime.model import Model
from octavo.runtime.quantize import RecipeSource, load_recipe, quantize_in_memory
from octavo.utils.device import resolve_dtype
from octavo.utils.hashing import hash_value

INITIALIZER_STD = 0.02
SEED_RANGE = 2**32


class _RandomParameter(NamedTuple):
    """A lazy bfloat16 tensor with transformers' initialization, seeded by its name."""

    name: str
    shape: torch.Size
    device: torch.device

    def read(self) -> torch.Tensor:
        tensor = torch.empty(self.shape, dtype=torch.bfloat16, device=self.device)
        if tensor.ndim == 1:
            is_norm_weight = self.name.endswith("weight")
            return tensor.fill_(1 if is_norm_weight else 0)
        seed = int(hash_value(self.name), 16) % SEED_RANGE
        return tensor.normal_(0, INITIALIZER_STD, generator=torch.Generator(self.device).manual_seed(seed))


def create_random_checkpoint(config: ModelConfig, device: torch.device) -> Checkpoint:
    """Return a checkpoint whose weights are generated when they are read, so the float model need not fit in memory."""
    checkpoint = Checkpoint.from_config("random weights", config)
    shapes = checkpoint.parameter_shapes
    return checkpoint.with_weights({name: _RandomParameter(name, shape, device) for name, shape in shapes.items()})


def create_quantized_model(
    config: ModelConfig, recipe: RecipeSource, calibration_samples: Sequence[Sample], device: torch.device
) -> Model:
    """Calibrate a random model. Placeholder scales give zero or saturated values, which overstate throughput."""
    checkpoint = create_random_checkpoint(config, device)
    float_model = Model.from_checkpoint(checkpoint, device=device, dtype=resolve_dtype(None, device))
    return quantize_in_memory(float_model, load_recipe(checkpoint.architecture, recipe), calibration_samples)


def create_transformers_model(config: ModelConfig, device: torch.device, dtype: torch.dtype = torch.bfloat16) -> Any:
    model_class = getattr(transformers, get_architecture(config["model_type"]).checkpoint_class)
    torch.manual_seed(0)
    with device:
        return model_class._from_config(transformers.AutoConfig.for_model(**config), dtype=dtype).eval()
