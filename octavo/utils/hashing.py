"""Content hashes, all XXH3-128. They detect accidental differences, but are not cryptographic."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import xxhash

if TYPE_CHECKING:
    from torch import Tensor


def hash_value(value: object) -> str:
    """Hash the JSON form of `value`. An object with no JSON form contributes its `repr`, so pass no tensor."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=repr).encode())


def hash_bytes(buffer: Any) -> str:
    """Hash any object with the buffer protocol, such as an mmap, without copying it."""
    return xxhash.xxh3_128_hexdigest(buffer)


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, cast(Any, xxhash.xxh3_128)).hexdigest()


def hash_tensors(named_tensors: Iterable[tuple[str, "Tensor"]]) -> str:
    """Hash each tensor's name, dtype, shape and bytes, in iteration order."""
    import torch  # deferred: scoring and the CLI use this module without PyTorch

    digest = xxhash.xxh3_128()
    for name, tensor in named_tensors:
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().flatten().view(torch.uint8).cpu().numpy().data)
    return digest.hexdigest()
