"""Lookup of the supported architectures by `model_type`. Each is the subpackage of that name."""

import importlib
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from octavo.errors import InputError
from octavo.language.layers import Network

PACKAGE_DIRECTORY = Path(__file__).parent
MODEL_TYPES = tuple(module.name for module in pkgutil.iter_modules([str(PACKAGE_DIRECTORY)]) if module.ispkg)


class Architecture(NamedTuple):
    model_class: type[Network]
    config_class: Any  # a subclass of transformers' `PreTrainedConfig`
    checkpoint_class: str  # the name of the transformers class that has the same weights and logits
    default_benchmark: str
    directory: Path
    shares_recipes_with: str | None = None  # the `model_type` whose recipes also apply

    def list_recipes(self) -> dict[str, Path]:
        """Map each shipped recipe's name to its file. The architecture's recipes override the common ones."""
        directories = [PACKAGE_DIRECTORY, self.directory]
        if self.shares_recipes_with is not None:
            directories.insert(1, PACKAGE_DIRECTORY / self.shares_recipes_with)
        return {path.stem: path for directory in directories for path in sorted(directory.glob("recipes/*.yaml"))}


def get_architecture(model_type: object, config: Mapping[str, Any] | None = None) -> Architecture:
    """Return the subpackage's `ARCHITECTURE` or, if it has several heads, the one that it selects for `config`."""
    if model_type not in MODEL_TYPES:
        raise InputError(f"model_type {model_type!r} is not supported; supported: {', '.join(MODEL_TYPES)}")
    package = importlib.import_module(f"octavo.language.{model_type}")
    if config is not None and hasattr(package, "select_architecture"):
        return package.select_architecture(config)
    return package.ARCHITECTURE
