"""Recipes: the quantization scheme of each operator. docs/recipes.md describes the YAML format.

The field names of the schemes are also keys of `qformat.json`.
"""

import dataclasses
import math
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic.dataclasses import dataclass

from octavo.errors import InputError
from octavo.ops.formats import FORMATS, NumberFormat
from octavo.quant.recipe_parsing import (
    Scheme,
    fold_case,
    normalize_keys,
    parse_integer,
    require_mapping,
    validate_entries,
)
from octavo.quant.recipe_yaml import read_yaml

INT4_GROUP_SIZES = (32, 64, 128)
MAX_ATTENTION_HADAMARD_SIZE = 64
BLOCK_INDEX_PATTERN = re.compile(r"-?\d{1,9}")

GeluVariant = Literal["model", "erf", "tanh"]


@dataclass(frozen=True)
class LinearScheme(Scheme):
    """How a linear layer is quantized. `scale`, `percentile` and `zero_point` apply to the input activation."""

    format: Literal["int8", "int4", "fp8", "fp8-block", "mxfp8", "mxfp4", "nvfp4", "float"] = "int8"
    weight_only: bool = False
    scale: Literal["token", "static"] = "token"
    percentile: float = 100.0
    zero_point: bool = False
    smoothing: float | Literal["search"] = 0.0  # SmoothQuant's alpha
    fold: bool = False
    hadamard: Annotated[Literal[0, 16, 32, 64, 128], pydantic.BeforeValidator(parse_integer)] = 0
    weight_range: Literal["minmax", "mse", "weighted_mse"] = "minmax"
    input_range: Literal["minmax", "mse"] = "minmax"
    rounding: Literal["nearest", "gptq"] = "nearest"
    group_size: Annotated[Literal[0, 16, 32, 64, 128], pydantic.BeforeValidator(parse_integer)] = 0  # 0: the format's
    weight_zero_point: bool = False
    smoothing_statistic: Literal["absmax", "rms", "mean", "search"] = "absmax"  # of each input channel's magnitude
    error_compensation: bool = False  # GPTQ also corrects the errors of the quantized layers before this one

    @classmethod
    def _complete_entries(cls, inherited: dict[str, Any], entries: dict[str, Any]) -> dict[str, Any]:
        """A change of format resets the settings that belong to one format, and INT4 implies `weight_only`."""
        format_name = fold_case(entries.get("format"))
        if "format" in entries and format_name != inherited.get("format"):
            inherited = inherited | {"group_size": 0, "weight_zero_point": False}
        if format_name == "int4":
            inherited = inherited | {"weight_only": True}
        return inherited | entries

    def __post_init__(self) -> None:
        if self.zero_point and self.format == "int4":
            raise ValueError("zero_point applies to activations; for int4 weights, set weight_zero_point")
        if self.smoothing != "search" and not 0 <= self.smoothing <= 1:
            raise ValueError(f"smoothing must be from 0 to 1, got {self.smoothing}")
        if not 90 <= self.percentile <= 100:
            raise ValueError(f"percentile must be from 90 to 100, got {self.percentile}")
        if self.scale == "token" and (self.zero_point or self.percentile < 100):
            raise ValueError("zero_point and percentile need `scale: static`")
        if self.format == "float":
            return
        self._validate_weight_groups()
        if self.smoothing_statistic == "search" and self.smoothing not in (0, "search"):
            raise ValueError(f"`smoothing_statistic: search` needs `smoothing: search`, got {self.smoothing}")
        if self.error_compensation and self.rounding != "gptq":
            raise ValueError(f"error_compensation needs `rounding: gptq`, got {self.rounding}")
        if self.input_range == "mse" and (self.format, self.scale) != ("int8", "static"):
            raise ValueError("`input_range: mse` needs `format: int8` and `scale: static`")
        if self.scale == "static" and self.weight_only:
            raise ValueError("weight_only does not support `scale: static`")
        if self.scale == "static" and self.number_format.group_size:
            raise ValueError(f"{self.format} does not support `scale: static`")
        if self.zero_point and not self.number_format.element.is_integer:
            raise ValueError(f"{self.format} has no zero_point")

    def _validate_weight_groups(self) -> None:
        if self.format == "int4":
            if not self.weight_only:
                raise ValueError("int4 needs `weight_only: true`")
            if self.number_format.group_size not in INT4_GROUP_SIZES:
                raise ValueError(f"the group_size of int4 must be one of {INT4_GROUP_SIZES}, got {self.group_size}")
        elif self.weight_zero_point:
            raise ValueError(f"weight_zero_point needs `format: int4`, got {self.format}")
        elif self.group_size not in (0, FORMATS[self.format].group_size):
            raise ValueError(f"`group_size: {self.group_size}` needs `format: int4`, got {self.format}")

    @property
    def number_format(self) -> NumberFormat:
        """The format of the quantized values, with the scheme's group size. Undefined for `format: float`."""
        number_format = FORMATS[self.format]
        return dataclasses.replace(number_format, group_size=self.group_size) if self.group_size else number_format

    @property
    def has_input_range(self) -> bool:
        """Whether calibration observes the input's range, for a static scale or a global scale."""
        return self.scale == "static" or (self.number_format.has_global_scale and not self.weight_only)

    @property
    def needs_hessian(self) -> bool:
        """Whether quantizing the weights needs the second moments of the input."""
        return self.rounding == "gptq" or self.weight_range == "weighted_mse"

    @property
    def needs_data(self) -> bool:
        """Whether calibration observes the input."""
        return bool(self.smoothing) or self.has_input_range or self.needs_hessian

    @property
    def has_kernel(self) -> bool:
        return self.number_format.has_weight_only_kernel if self.weight_only else self.number_format.has_kernel


@dataclass(frozen=True)
class AttentionScheme(Scheme):
    """How Q, K and V are quantized. `scale` applies to K and V, a decoder's KV cache, and only `token` is dynamic."""

    format: Literal["int8", "fp8", "float"] = "int8"
    scale: Literal["channel", "balanced", "rotated", "head", "token"] = "channel"
    query: Literal["token", "static"] = "token"
    zero_point: bool = False
    probabilities: Literal["float", "float16", "bfloat16", "int8"] = "float"

    def __post_init__(self) -> None:
        if self.zero_point and (self.format, self.scale, self.query) != ("int8", "head", "static"):
            raise ValueError("zero_point needs `format: int8`, `scale: head` and `query: static`")
        if self.has_token_scales and self.probabilities != "float":
            raise ValueError(f"`scale: token` does not support `probabilities: {self.probabilities}`")
        if self.format == "float" and self.probabilities != "float":
            raise ValueError(f"`probabilities: {self.probabilities}` needs an 8-bit attention format")

    @property
    def number_format(self) -> NumberFormat:
        """The format of the quantized values. Undefined for `format: float`."""
        return FORMATS[self.format]

    @property
    def has_kernel(self) -> bool:
        return not self.zero_point and self.probabilities == "float"

    @property
    def has_token_scales(self) -> bool:
        """Whether K and V have a run-time scale for each token and head."""
        return self.scale == "token"

    @property
    def is_rotated(self) -> bool:
        """Whether Q and K are smoothed and rotated before they are quantized."""
        return self.scale in ("rotated", "token")

    def get_hadamard_size(self, head_size: int) -> int:
        """Return the block size of the rotation of Q and K, or 0 if they are not rotated."""
        return math.gcd(head_size, MAX_ATTENTION_HADAMARD_SIZE) if self.is_rotated else 0


@dataclass(frozen=True)
class Recipe:
    """The schemes of a model's linear layers, attentions and head, and its model-wide transforms."""

    linear: LinearScheme = LinearScheme()
    attention: AttentionScheme = AttentionScheme()
    head: LinearScheme = LinearScheme(format="float")
    # Overrides of `linear`, keyed by a glob pattern of layer names or by a block index.
    layers: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    rotation: Annotated[bool, pydantic.BeforeValidator(fold_case)] = False  # of the residual stream
    gelu: Annotated[GeluVariant, pydantic.BeforeValidator(fold_case)] = "model"

    @classmethod
    def parse(cls, content: Any) -> "Recipe":
        """Validate the mapping `content`, in which `head` and `layers` override `linear`. Raises `InputError`."""
        sections = normalize_keys(cls, content, "the recipe")
        linear = LinearScheme.parse(sections.get("linear"), "linear")
        sections["linear"] = linear
        sections["attention"] = AttentionScheme.parse(sections.get("attention"), "attention")
        if "head" in sections:
            sections["head"] = linear.override(sections["head"], "head")
        layers = {}
        for pattern, overrides in require_mapping(sections.get("layers"), "layers").items():
            linear.override(overrides, f"layers: {pattern}")
            layers[str(pattern)] = dict(overrides or {})
        sections["layers"] = layers
        return validate_entries(cls, sections, "the recipe")

    @classmethod
    def read(cls, path: Path) -> "Recipe":
        """Read a YAML file. An `InputError` names `path`."""
        try:
            content = read_yaml(path)
            if not content:
                raise InputError("the file is empty; expected a mapping of keys and values")
            return cls.parse(content)
        except InputError as error:
            raise InputError(f"recipe {path}: {error}") from error

    def resolve_layer_schemes(self, block_indices: Mapping[str, int]) -> dict[str, LinearScheme]:
        """Return the scheme of each linear layer, given its block index. Later patterns override earlier ones."""
        schemes = dict.fromkeys(block_indices, self.linear)
        for pattern, overrides in self.layers.items():
            for name in _match_layers(pattern, block_indices):
                schemes[name] = schemes[name].override(overrides, f"layers: {pattern}")
        return schemes


def _match_layers(pattern: str, block_indices: Mapping[str, int]) -> list[str]:
    """Return the layers that a glob pattern or a block index selects. A negative index counts from the last block."""
    if BLOCK_INDEX_PATTERN.fullmatch(pattern):
        num_blocks = max(block_indices.values()) + 1
        names = [name for name, index in block_indices.items() if int(pattern) in (index, index - num_blocks)]
    else:
        names = [name for name in block_indices if fnmatchcase(name, pattern)]
    if not names:
        example = next(iter(block_indices))
        raise InputError(f"the recipe's pattern {pattern!r} matches no layer; layer names look like {example}")
    return names
