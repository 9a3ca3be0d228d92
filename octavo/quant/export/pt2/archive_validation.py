"""An allowlist for the content of `.pt2` files, because torch's loader unpickles and evaluates parts of them."""

import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch.export.pt2_archive import PT2ArchiveReader

from octavo.errors import InputError

MAX_QUOTED_CHARACTERS = 80

_ALLOWED_ENTRY = re.compile(
    r"archive_format|archive_version|byteorder|\.data/(version|serialization_id)|models/model\.json"
    r"|data/sample_inputs/model\.pt|data/weights/(weight_\d+|model_weights_config\.json)"
    r"|data/constants/(tensor_\d+|model_constants_config\.json)"
)
_ALLOWED_ZIP_ENTRY = re.compile(rf"[\w.-]+/({_ALLOWED_ENTRY.pattern})")  # below the archive's root directory

# JSON keys that must be false or empty.
_EXECUTABLE_KEYS = ("use_pickle", "guards_code", "metadata", "custom_obj_values")

# JSON strings must be identifiers, except under these keys.
_IDENTIFIER = re.compile(r"[\w.]*", re.ASCII)
_TREE_SPEC = re.compile(r'([\[\]{},: 1]|"(type|context|children_spec|builtins\.(tuple|list|dict)|null|\[\])"|null)*')
_ALLOWED_STRINGS = {
    "target": re.compile(r"torch\.ops\.(aten\.(?!from_file|save|set_)|octavo\.)\w+\.\w+|_operator\.getitem", re.ASCII),
    "expr_str": re.compile(r"(Symbol\('s\d+'(, (positive|integer|nonnegative)=True)*\)|Integer\(\d+\)|Mul\(|, |\))+"),
    "as_float": re.compile("-?Infinity"),
    "torch_version": re.compile(r"[\w.+]*", re.ASCII),
    "in_spec": _TREE_SPEC,
    "out_spec": _TREE_SPEC,
}


def validate_archive(path: Path) -> None:
    """Raise `InputError` unless the archive holds only uncompressed tensors, names and allowed operators."""
    with zipfile.ZipFile(path) as zip_file:
        zip_entries = zip_file.infolist()
    if sum(entry.file_size for entry in zip_entries) > path.stat().st_size:
        raise InputError(f"{path} is compressed, which Octavo's exports never are, and could expand to any size")
    disallowed = next(_find_disallowed_content(path, zip_entries), None)
    if disallowed is not None:
        raise InputError(
            f"{path} holds {disallowed[:MAX_QUOTED_CHARACTERS]!r}, which Octavo never writes; loading it could run code"
        )


def _find_disallowed_content(path: Path, zip_entries: list[zipfile.ZipInfo]) -> Iterator[str]:
    # Python's and torch's zip readers can list different entries for one malformed file, so both lists are checked.
    for entry in zip_entries:
        if not _ALLOWED_ZIP_ENTRY.fullmatch(entry.filename):
            yield entry.filename
    with PT2ArchiveReader(str(path)) as archive:
        for name in archive.get_file_names():
            is_pickle = name.endswith(".pt") and bool(archive.read_bytes(name))
            if is_pickle or not _ALLOWED_ENTRY.fullmatch(name):
                yield name
            elif name.endswith(".json"):
                yield from _find_disallowed_json(json.loads(archive.read_string(name)), key="")


def _find_disallowed_json(value: Any, key: str) -> Iterator[str]:
    if key in _EXECUTABLE_KEYS and value:
        yield key
    elif isinstance(value, dict):
        for child_key, child in value.items():
            yield from _find_disallowed_json(child_key, key="")
            yield from _find_disallowed_json(child, key=child_key)
    elif isinstance(value, list):
        for child in value:
            yield from _find_disallowed_json(child, key)
    elif isinstance(value, str) and not _ALLOWED_STRINGS.get(key, _IDENTIFIER).fullmatch(value):
        yield value
