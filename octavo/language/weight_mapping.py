"""Mapping of a checkpoint's tensors to a model's parameters. Every tensor is used, known to be unused, or rejected."""

import re
from collections.abc import Collection, Mapping, Sequence

import torch
from safetensors import safe_open
from torch import Tensor

from octavo.errors import InputError
from octavo.language.layers import Network
from octavo.utils.safetensors_io import SafetensorsEntry, StreamedTensors, TensorSource

# Name components that DistributedDataParallel, torch.compile, FSDP and activation checkpointing insert.
WRAPPER_COMPONENTS = frozenset({"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
# Prefixes of wrappers that hold the model as an attribute, such as PEFT's and Lightning's.
WRAPPER_PREFIXES = ("base_model.model.", "model.")
LEGACY_SUFFIXES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
FLOAT_DTYPES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32", torch.float64: "F64"}
MAX_LISTED_NAMES = 3


def map_weights(
    model: Network,
    tensors: Mapping[str, TensorSource],
    *,
    tie_word_embeddings: bool,
    quantized_shapes: Mapping[str, torch.Size],
    description: str,
) -> dict[str, TensorSource]:
    """Return the validated source of each parameter of `model`, in the model's order.

    Args:
        tensors: the checkpoint's tensors, under their stored names.
        tie_word_embeddings: whether the head may share the embedding's weight. If it does, both map to one object.
        quantized_shapes: the unpacked shape of each quantized weight. All other weights must be floats.
        description: the checkpoint's name in error messages.
    """
    parameters = dict(model.named_parameters())
    weights = _rename_tensors(model, tensors, description)
    if tie_word_embeddings:
        _tie_head(model, weights)
    unexpected_names = [name for name in weights if name not in parameters]
    missing_names = [name for name in parameters if name not in weights]
    if unexpected_names or missing_names:
        raise InputError(_format_name_mismatch(model, unexpected_names, missing_names, description))
    for name, parameter in parameters.items():
        if name not in quantized_shapes:
            _require_float(name, weights[name], description)
        shape = quantized_shapes.get(name, weights[name].shape)
        if shape != parameter.shape:
            raise InputError(
                f"{name} of {description} has shape {list(shape)}, but the config implies {list(parameter.shape)}"
            )
    return {name: weights[name] for name in parameters}


def _rename_tensors(model: Network, tensors: Mapping[str, TensorSource], description: str) -> dict[str, TensorSource]:
    """Key the tensors by parameter name, and drop those that the architecture lists as unused."""
    parameter_names = dict(model.named_parameters()).keys()
    buffer_names = dict(model.named_buffers()).keys()
    stored_names: dict[str, str] = {}
    for stored_name in tensors:
        name = _resolve_name(stored_name, parameter_names, model.base_model_prefix)
        is_ignored = any(re.search(rf"(^|\.){pattern}$", name) for pattern in model.ignored_tensors)
        if name in buffer_names or (is_ignored and name not in parameter_names):
            continue
        if name in stored_names:
            raise InputError(f"{description} stores {name} twice, as {stored_names[name]} and as {stored_name}")
        stored_names[name] = stored_name
    return {name: tensors[stored_name] for name, stored_name in stored_names.items()}


def _resolve_name(stored_name: str, parameter_names: Collection[str], base_model_prefix: str) -> str:
    """Return the parameter that `stored_name` denotes, or `stored_name` if there is none."""
    name = ".".join(component for component in stored_name.split(".") if component not in WRAPPER_COMPONENTS)
    for legacy_suffix, suffix in LEGACY_SUFFIXES.items():
        if name.endswith(legacy_suffix):
            name = name.removesuffix(legacy_suffix) + suffix
    candidates = [name, base_model_prefix + name]
    candidates += [name.removeprefix(prefix) for prefix in (base_model_prefix, *WRAPPER_PREFIXES)]
    return next((candidate for candidate in candidates if candidate in parameter_names), stored_name)


def _tie_head(model: Network, weights: dict[str, TensorSource]) -> None:
    """Tie as transformers does: a missing tensor is replaced by the other, and two tensors that differ stay untied."""
    head_name = model.head_weight_name
    embedding_name = model.embedding_weight_name
    if embedding_name not in weights:
        if head_name in weights:
            weights[embedding_name] = weights[head_name]
    elif head_name not in weights or _has_equal_values(weights, head_name, embedding_name):
        weights[head_name] = weights[embedding_name]


def _has_equal_values(weights: Mapping[str, TensorSource], first_name: str, second_name: str) -> bool:
    tensors = StreamedTensors(weights)
    first = tensors[first_name]
    second = tensors[second_name]
    if first.is_meta or first.dtype != second.dtype:
        return False
    return torch.equal(first, second.to(first.device))


def _require_float(name: str, source: TensorSource, description: str) -> None:
    dtype: object
    if isinstance(source, Tensor):
        dtype = source.dtype
    elif isinstance(source, SafetensorsEntry):
        with safe_open(source.path, "pt", backend="pread") as file:
            dtype = file.get_slice(source.name).get_dtype()
    else:
        return  # a generated tensor has no stored dtype
    if dtype not in FLOAT_DTYPES and dtype not in FLOAT_DTYPES.values():
        raise InputError(
            f"{name} of {description} has dtype {dtype}, but no compressed-tensors quantization_config declares it "
            "as quantized; use the float checkpoint"
        )


def _format_name_mismatch(
    model: Network, unexpected_names: Sequence[str], missing_names: Sequence[str], description: str
) -> str:
    problems = []
    if missing_names:
        problems.append(f"lacks {_format_names(missing_names)}")
    if unexpected_names:
        problems.append(f"has tensors that its config does not use: {_format_names(unexpected_names)}")
    message = f"{description} {', and '.join(problems)}"
    if any("lora_" in name for name in unexpected_names):
        return f"{message}; merge the LoRA adapter with `merge_and_unload()`"
    if any(re.search(r"scale|qweight|zero_point|SCB", name) for name in unexpected_names):
        return f"{message}; it is quantized without a compressed-tensors quantization_config, so use the float model"
    if model.is_causal and missing_names == [model.head_weight_name]:
        return f"{message}; it has no LM head, and tie_word_embeddings is false"
    if model.output_type == "span" and model.head_weight_name in missing_names:
        return (
            f"{message}; a classifier must name its class in the config's `architectures`, and an embedding model "
            "needs the modules.json of sentence-transformers, which names its pooling"
        )
    return message


def _format_names(names: Sequence[str]) -> str:
    listed = ", ".join(names[:MAX_LISTED_NAMES])
    remaining_count = len(names) - MAX_LISTED_NAMES
    return f"{listed} and {remaining_count} more" if remaining_count > 0 else listed
