"""Converting a checkpoint's `quantization_config` to Octavo's schemes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from octavo.errors import InputError, require_choice
from octavo.quant.artifact.manifest import format_validation_error
from octavo.quant.export.compressed_tensors.schemes import FORMAT_MAPPINGS, QuantizationFields
from octavo.quant.export.compressed_tensors.targets import TargetMatch, match_targets
from octavo.quant.recipe import INT4_GROUP_SIZES, LinearScheme

if TYPE_CHECKING:
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme

# Checkpoints with quantized values are published under either status. The reader checks the tensors' dtypes.
SUPPORTED_STATUSES = ("compressed", "frozen")
LAYOUT_FIELDS = ("num_bits", "type", "strategy", "group_size", "block_structure")


def parse_quantization_config(content: Any) -> "QuantizationConfig":
    """Validate the JSON `content`, and reject the checkpoint-wide features that Octavo does not implement."""
    from compressed_tensors.quantization import QuantizationConfig  # deferred: slow to import

    if not isinstance(content, Mapping):
        raise InputError("quantization_config is not a JSON object")
    require_choice("quant_method", content.get("quant_method"), ["compressed-tensors"])
    require_choice("quantization_status", content.get("quantization_status"), SUPPORTED_STATUSES)
    # In the dense format, sparsity only describes the zeros of ordinary weights.
    sparsity = content.get("sparsity_config")
    if sparsity and not (isinstance(sparsity, Mapping) and sparsity.get("format") == "dense"):
        raise InputError(f"sparsity_config is implemented only for the format 'dense', got {sparsity}")

    try:
        config = QuantizationConfig.model_validate(content)
    except ValidationError as error:
        raise InputError(f"quantization_config is invalid: {format_validation_error(error)}") from error
    except (KeyError, NotImplementedError) as error:  # an unknown preset, or an unknown activation strategy
        raise InputError(f"quantization_config is invalid: {error}") from error
    _validate_attention_schemes(config)
    return config


def find_linear_scheme(config: "QuantizationConfig", name: str) -> LinearScheme | None:
    """Return the scheme of the linear layer `name`, or None if it is not quantized."""
    if match_targets(name, config.ignore or ()) is not TargetMatch.NONE:
        return None
    group = max(_list_groups(config), key=lambda group: match_targets(name, group.targets), default=None)
    if group is None or match_targets(name, group.targets) is TargetMatch.NONE:
        return None
    scheme = _convert_group(group)
    if scheme is None:
        fields = group.model_dump(mode="json", exclude={"targets"}, exclude_none=True)
        raise InputError(f"the quantization scheme of {name} is not implemented: {fields}")
    return scheme


def _list_groups(config: "QuantizationConfig") -> list["QuantizationScheme"]:
    """List the config groups. Validation has already expanded those that were preset names."""
    groups: list[Any] = list(config.config_groups.values())
    return groups


def _validate_attention_schemes(config: "QuantizationConfig") -> None:
    """Raise `InputError` unless the KV cache and the groups without weights, which are attention's, are static FP8."""
    if config.kv_cache_scheme is not None and not _is_static_fp8(config.kv_cache_scheme):
        raise InputError("kv_cache_scheme is implemented only for static, symmetric FP8 per tensor or per head")
    for group in _list_groups(config):
        if group.weights is not None:
            continue
        has_fp8_inputs = group.input_activations is not None and _is_static_fp8(group.input_activations)
        if config.kv_cache_scheme is None or not has_fp8_inputs or group.output_activations is not None:
            raise InputError(
                f"the config group of {', '.join(group.targets[:1])} has no weights, which is not implemented "
                "except for static, symmetric FP8 attention inputs with a kv_cache_scheme"
            )


def _is_static_fp8(args: "QuantizationArgs") -> bool:
    is_fp8 = args.type == "float" and args.num_bits == 8
    return is_fp8 and args.symmetric and not args.dynamic and args.strategy in ("tensor", "attn_head")


def _convert_group(group: "QuantizationScheme") -> LinearScheme | None:
    """Return the equivalent scheme, or None if Octavo has none."""
    weights = group.weights
    if weights is None or weights.dynamic or group.output_activations is not None:
        return None
    if weights.type == "int" and weights.num_bits == 4:
        if weights.strategy != "group" or weights.group_size not in INT4_GROUP_SIZES or group.input_activations:
            return None
        fields = {"format": "int4", "group_size": weights.group_size, "weight_zero_point": not weights.symmetric}
        return LinearScheme.parse(fields, "quantization_config")
    if not weights.symmetric:
        return None
    # The reader repeats a per-tensor scale for each channel. A group_size of -1 also means per channel.
    if weights.strategy in ("tensor", "channel"):
        weights = weights.model_copy(update={"strategy": "channel", "group_size": None})

    inputs = group.input_activations
    format_name: Any
    for format_name, mapping in FORMAT_MAPPINGS.items():
        if not _has_layout(weights, mapping.weights):
            continue
        if inputs is None:
            return LinearScheme(format=format_name, weight_only=True)
        if inputs.dynamic and inputs.symmetric and _has_layout(inputs, mapping.dynamic_inputs):
            return LinearScheme(format=format_name)
        if not inputs.dynamic and _has_layout(inputs, mapping.static_inputs):
            fields = {"format": format_name, "scale": "static", "zero_point": not inputs.symmetric}
            return LinearScheme.parse(fields, "quantization_config")
    return None


def _has_layout(args: "QuantizationArgs", expected: QuantizationFields) -> bool:
    return all(getattr(args, field) == expected.get(field) for field in LAYOUT_FIELDS)
