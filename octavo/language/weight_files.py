"""Listing of the tensors in a checkpoint's safetensors or PyTorch files, single or sharded."""

import glob
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path

import pydantic
import torch
from torch import Tensor

from octavo.errors import InputError
from octavo.language.hub import ModelFiles
from octavo.utils.safetensors_io import TensorSource, list_tensors
from octavo.utils.text_io import read_json

INDEX_SUFFIX = ".index.json"
# In transformers' order of precedence. The last is MLPerf's reference BERT.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "model.pytorch",
)


class ShardIndex(pydantic.BaseModel):
    weight_map: dict[str, str]  # tensor name -> shard file


def list_checkpoint_tensors(files: ModelFiles, weight_file: str | None = None) -> dict[str, TensorSource]:
    """List the tensors under their stored names. `weight_file` is the config's `transformers_weights`."""
    candidates = [str(weight_file)] if weight_file else WEIGHT_FILES
    for file_name in candidates:
        path = files.get_path(file_name)
        files.fetch([glob.escape(file_name)])
        if path.exists():
            return _list_sharded_tensors(files, path) if file_name.endswith(INDEX_SUFFIX) else _list_file_tensors(path)
    raise InputError(f"{files.name} has no weights; expected one of: {', '.join(candidates)}")


def _list_sharded_tensors(files: ModelFiles, index_path: Path) -> dict[str, TensorSource]:
    try:
        weight_map = ShardIndex.model_validate(read_json(index_path)).weight_map
    except pydantic.ValidationError as error:
        raise InputError(f"{index_path} is corrupt: weight_map must map tensor names to shard files") from error
    shard_paths = {shard: files.get_path(shard) for shard in sorted(set(weight_map.values()))}
    files.fetch([glob.escape(shard) for shard in shard_paths])
    tensors: dict[str, TensorSource] = {}
    for shard, path in shard_paths.items():
        for name, tensor in _list_file_tensors(path).items():
            if name not in tensors or weight_map.get(name) == shard:  # the index decides between duplicates
                tensors[name] = tensor
    return tensors


def _list_file_tensors(path: Path) -> dict[str, TensorSource]:
    if path.suffix == ".safetensors":
        return dict(list_tensors(path))
    try:
        state_dict = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} is corrupt, or contains objects other than tensors that could run code") from error
    except Exception as error:  # a corrupt pickle stream raises arbitrary exceptions
        raise InputError(f"cannot read {path}: {error!r}") from error
    if not isinstance(state_dict, Mapping):
        raise InputError(f"{path} must contain a state dict, got {type(state_dict).__name__}")
    for name, value in state_dict.items():
        if not isinstance(name, str) or not isinstance(value, Tensor):
            raise InputError(f"{path} must contain a flat state dict, but {name!r} is a {type(value).__name__}")
    return {name: tensor.detach() for name, tensor in state_dict.items()}
