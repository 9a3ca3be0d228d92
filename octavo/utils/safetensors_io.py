"""Reading and writing safetensors files. Tensors are either memory-mapped, or read one at a time."""

import errno
import functools
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from octavo.errors import InputError
from octavo.utils.output_file import replace_atomically

# These mean that the path is wrong. Mapping a directory gives ENODEV. Any other I/O error may be transient.
INVALID_PATH_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENODEV, errno.EACCES)

_RUST_OS_ERROR = re.compile(r"\(os error (\d+)\)")


class LazyTensor(Protocol):
    """A tensor that uses no memory until it is read."""

    @property
    def shape(self) -> torch.Size: ...

    def read(self) -> Tensor: ...


class SafetensorsEntry(NamedTuple):
    path: Path
    name: str
    shape: torch.Size

    def read(self) -> Tensor:
        with _translate_read_errors(self.path), safe_open(self.path, "pt", backend="pread") as file:
            return file.get_tensor(self.name)


TensorSource = Tensor | LazyTensor


class StreamedTensors(Mapping[str, Tensor]):
    """A mapping that reads a tensor on each access, and caches none."""

    def __init__(self, sources: Mapping[str, TensorSource]) -> None:
        self._sources = sources

    def __getitem__(self, name: str) -> Tensor:
        return _read_source(self._sources[name])

    def __contains__(self, name: object) -> bool:
        return name in self._sources  # the inherited method would read the tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)


def map_tensors(sources: Mapping[str, TensorSource]) -> dict[str, Tensor]:
    """Resolve `sources` to tensors, mapping each safetensors file once."""
    read_file_once = functools.cache(read_tensors)
    tensors = {}
    for name, source in sources.items():
        if isinstance(source, SafetensorsEntry):
            tensors[name] = read_file_once(source.path)[source.name]
        else:
            tensors[name] = _read_source(source)
    return tensors


def list_tensors(path: Path) -> dict[str, TensorSource]:
    """Read only the header of `path`, and return its entries in file order."""
    with _translate_read_errors(path), safe_open(path, "pt", backend="pread") as file:
        return {
            name: SafetensorsEntry(path=path, name=name, shape=torch.Size(file.get_slice(name).get_shape()))
            for name in file.offset_keys()
        }


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Memory-map all tensors of `path`."""
    with _translate_read_errors(path):
        return load_file(path)


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write `tensors` atomically. A failure raises an `OSError` that names `path`."""
    cpu_tensors = {name: tensor.contiguous().cpu() for name, tensor in tensors.items()}
    with replace_atomically(path) as temporary_path:
        temporary_path.touch()
        default_mode = temporary_path.stat().st_mode
        try:
            save_file(cpu_tensors, temporary_path, metadata={"format": "pt"})
        except SafetensorError as error:
            error_number = _get_errno(error)
            raise OSError(error_number, os.strerror(error_number) if error_number else str(error)) from error
        temporary_path.chmod(default_mode)  # safetensors creates the file with mode 0600


def _read_source(source: TensorSource) -> Tensor:
    return source if isinstance(source, Tensor) else source.read()


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    """Raise `InputError` for a wrong path or a corrupt file, and `OSError` for an I/O failure. Both name `path`."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        error_number = _get_errno(error)
        if error_number is None or error_number in INVALID_PATH_ERRNOS:
            raise InputError(f"cannot read {path}: {error}") from error
        raise OSError(error_number, os.strerror(error_number), str(path)) from error


def _get_errno(error: OSError | SafetensorError) -> int | None:
    """safetensors reports the error number only in its message."""
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno
    match = _RUST_OS_ERROR.search(str(error))
    return int(match[1]) if match else None
