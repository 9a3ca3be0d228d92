"""Checksums of the files of an artifact or export. They detect corruption and accidental edits, not forgery.

New manifests store XXH3-128 hex digests. Manifests written by 0.3.0 store CRC-32 integers, which are only verified.
"""

import json
import mmap
import os
import re
import zlib
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from octavo.errors import InputError
from octavo.utils.hashing import hash_bytes, hash_value

Checksum = str | int

# These files and manifest keys change no logit and no prompt, so users may edit them.
EDITABLE_FILES = re.compile(
    r"(.*/)?\..*|generation_config\.json|(README|LICENSE|NOTICE).*|(operators|graph|prefill|decode|encode)\.txt"
)
EDITABLE_KEYS = ("checksums", "provenance", "recipe", "artifact")

TEXT_SUFFIXES = (".json", ".txt", ".jinja")
CRC_BINARY_SUFFIXES = (".safetensors", ".pt2")  # 0.3.0 treated every other file as text


def compute_checksums(manifest_path: Path, manifest: Mapping[str, Any]) -> dict[str, str]:
    """Hash the JSON content `manifest`, and each file below the directory of `manifest_path`, by relative path."""
    directory = manifest_path.parent
    paths = [path for path in directory.rglob("*") if path.is_file() and path != manifest_path]
    names = sorted(path.relative_to(directory).as_posix() for path in paths)
    names = [name for name in names if not EDITABLE_FILES.fullmatch(name)]
    with ThreadPoolExecutor() as executor:
        checksums = dict(zip(names, executor.map(_compute_xxh3, [directory / name for name in names])))
    checksums[manifest_path.name] = hash_value(_drop_editable_keys(manifest))
    return checksums


@contextmanager
def verify_checksums(
    manifest_path: Path, manifest: Mapping[str, Any], file_names: Collection[str] | None = None
) -> Iterator[None]:
    """Hash files on background threads while the block runs, and raise `InputError` at its end if one differs.

    Args:
        manifest_path: The manifest's file. The checksums' keys are relative to its directory.
        manifest: The manifest's JSON content. Without a `checksums` key, nothing is verified.
        file_names: The files to verify, by default all that have a checksum.
    """
    # 0.3.0 stored null for a subdirectory.
    stored = {name: value for name, value in manifest.get("checksums", {}).items() if value is not None}
    names = [name for name in stored if file_names is None or name in file_names]

    def is_unchanged(name: str) -> bool:
        is_crc = isinstance(stored[name], int)
        path = manifest_path.parent / name
        if path == manifest_path:
            content = _drop_editable_keys(manifest)
            return stored[name] == (_compute_json_crc(content) if is_crc else hash_value(content))
        return path.is_file() and stored[name] == (_compute_crc(path) if is_crc else _compute_xxh3(path))

    executor = ThreadPoolExecutor(max_workers=os.cpu_count())
    try:
        results = executor.map(is_unchanged, names)
        yield
        changed_names = [name for name, unchanged in zip(names, results) if not unchanged]
    finally:
        executor.shutdown(cancel_futures=True)
    if changed_names:
        raise InputError(
            f"{manifest_path.parent / changed_names[0]} is missing or was changed after it was written; "
            f"if that is intended, delete `checksums` from {manifest_path.name}"
        )


def _drop_editable_keys(manifest: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in manifest.items() if key not in EDITABLE_KEYS}


def _compute_xxh3(path: Path) -> str:
    return hash_bytes(_map_file(path, is_text=path.suffix in TEXT_SUFFIXES))


def _compute_crc(path: Path) -> int:
    return zlib.crc32(_map_file(path, is_text=path.suffix not in CRC_BINARY_SUFFIXES))


def _compute_json_crc(content: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _map_file(path: Path, is_text: bool) -> bytes | mmap.mmap:
    """Return the bytes to hash: a binary file's memory map, or a text file without carriage returns."""
    if is_text:
        return path.read_bytes().replace(b"\r", b"")  # git may convert line endings
    if path.stat().st_size == 0:
        return b""  # an empty file cannot be mapped
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
