"""Online Hadamard rotations of linear layers' inputs, as a checkpoint's `transform_config`."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import torch
from pydantic import ValidationError
from torch import Tensor

from octavo.errors import InputError
from octavo.ops.reference.quantize import get_hadamard_matrix
from octavo.quant.artifact.manifest import format_validation_error
from octavo.quant.export.compressed_tensors.targets import LINEAR_CLASS, TargetMatch, list_targets, match_targets
from octavo.quant.graph.traced_model import TracedModel
from octavo.quant.qparams import QParams

if TYPE_CHECKING:
    from compressed_tensors.transform import TransformArgs, TransformScheme

HADAMARD_SIZES = (16, 32, 64, 128)
CPU = torch.device("cpu")


def build_transform_config(qparams: QParams, traced: TracedModel) -> dict[str, Any] | None:
    """Return the fields of a `TransformConfig`, with one group per block size, or None if no layer is rotated."""
    groups = {}
    for size, names in _group_by_hadamard_size(qparams).items():
        other_names = [name for name in traced.linears if name not in names]
        selection = {"targets": [LINEAR_CLASS], "ignore": list_targets(other_names, traced)}
        groups[_get_group_name(size)] = {
            "type": "hadamard",
            "head_dim": size,
            "apply": [selection | {"location": "input"}, selection | {"location": "weight_input", "inverse": True}],
        }
    return {"config_groups": groups} if groups else None


def create_transform_tensors(qparams: QParams) -> dict[str, Tensor]:
    """Return each group's matrix. Its layers share it, so it is stored once, under the first layer."""
    return {
        _get_matrix_name(names[0], _get_group_name(size)): get_hadamard_matrix(size, CPU).clone()
        for size, names in _group_by_hadamard_size(qparams).items()
    }


def extract_hadamard_sizes(content: Any, weights: dict[str, Tensor], traced: TracedModel) -> dict[str, int]:
    """Return the block size of each layer that the JSON `content` rotates, and remove the matrices from `weights`."""
    if not content:
        return {}
    from compressed_tensors.transform import TransformConfig  # deferred: slow to import

    try:
        config = TransformConfig.model_validate(content)
    except ValidationError as error:
        raise InputError(f"transform_config is invalid: {format_validation_error(error)}") from error

    sizes: dict[str, int] = {}
    for group_name, group in config.config_groups.items():
        # The transforms that are not online are already applied to the stored weights.
        online_items = [item for item in group.apply if item.is_online()]
        for item in online_items:
            _validate_online_item(group_name, group, item, traced)
            for name in _select_layers(item, traced):
                if name in sizes:
                    raise InputError(f"transform_config rotates the input of {name} twice, which is not implemented")
                in_features = traced.linears[name].in_features
                size = group.head_dim or in_features
                if size not in HADAMARD_SIZES or in_features % size:
                    raise InputError(
                        f"transform_config rotates {name} in blocks of {size}; the block size must be one of "
                        f"{HADAMARD_SIZES} and divide the {in_features} input features"
                    )
                _pop_matrix(weights, _get_matrix_name(name, group_name), size)
                sizes[name] = size
    return sizes


def _validate_online_item(
    group_name: str, group: "TransformScheme", item: "TransformArgs", traced: TracedModel
) -> None:
    if item.location != "input" or group.type != "hadamard" or group.randomize:
        raise InputError(
            f"the transform_config group {group_name} has type {group.type}, randomize {group.randomize} and location "
            f"{item.location}; only type hadamard without randomize is implemented, at the location input"
        )
    for target in item.targets:
        if all(match_targets(name, [target]) is TargetMatch.NONE for name in traced.linears):
            raise InputError(f"the target {target!r} of the transform_config group {group_name} is no linear layer")


def _select_layers(item: "TransformArgs", traced: TracedModel) -> list[str]:
    targeted_names = [name for name in traced.linears if match_targets(name, item.targets) is not TargetMatch.NONE]
    return [name for name in targeted_names if match_targets(name, item.ignore) is TargetMatch.NONE]


def _pop_matrix(weights: dict[str, Tensor], name: str, size: int) -> None:
    matrix = weights.pop(name, None)
    if matrix is not None and not torch.equal(matrix.float(), get_hadamard_matrix(size, matrix.device)):
        raise InputError(f"{name} is not Sylvester's Hadamard matrix of size {size}, the only one implemented")


def _group_by_hadamard_size(qparams: QParams) -> dict[int, list[str]]:
    names_by_size: dict[int, list[str]] = defaultdict(list)
    for name, scheme in qparams.linears.items():
        if scheme.hadamard:
            names_by_size[scheme.hadamard].append(name)
    return names_by_size


def _get_group_name(size: int) -> str:
    return f"hadamard{size}"


def _get_matrix_name(layer_name: str, group_name: str) -> str:
    return f"{layer_name}.{group_name}_input.weight"
