"""What a DATA argument refers to: the bundled sample, files, a hub dataset or objects in memory."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from octavo.data.values import quote_value
from octavo.errors import InputError
from octavo.utils.text_io import COMPRESSION_SUFFIXES

SAMPLE = "sample"
SAMPLE_DIRECTORY = Path(__file__).parent / SAMPLE
IN_MEMORY_LABEL = "in-memory data"

TEXT_SUFFIXES = (".txt", ".raw", ".md", ".text")
DATA_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".xlsx", ".parquet", ".pkl", ".pickle", *TEXT_SUFFIXES)

_HUB_NAME = re.compile(r"[\w-]+/[\w.-]+(:[\w.-]*){0,2}")
_SPLIT_NAME = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev)(?![a-z])")
_SAVE_TO_DISK_MARKERS = ("state.json", "dataset_dict.json")

DataSource = str | os.PathLike[str] | Iterable[Any]


def resolve_source(data: DataSource, sample_file: str) -> DataSource:
    """Replace the string `sample` with the path of the bundled file `sample_file`."""
    if isinstance(data, str) and data == SAMPLE:
        return SAMPLE_DIRECTORY / sample_file
    return data


def is_bundled_sample(source: DataSource) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).parent == SAMPLE_DIRECTORY


def is_hub_dataset(source: DataSource) -> bool:
    """Return whether `source` has the form `owner/name[:config[:split]]` and cannot be a local file."""
    if not isinstance(source, str) or not _HUB_NAME.fullmatch(source):
        return False
    return not os.path.lexists(source) and get_format_suffix(Path(source)) not in DATA_SUFFIXES


def is_saved_dataset(path: Path) -> bool:
    """Return whether `path` was written by `datasets`' `save_to_disk`."""
    return any(os.path.lexists(path / marker) for marker in _SAVE_TO_DISK_MARKERS)


def describe_data(source: DataSource) -> str:
    """Return the label of `source` for results and published files. It never includes a local directory."""
    if not isinstance(source, str | os.PathLike):
        return IN_MEMORY_LABEL
    if is_bundled_sample(source):
        return SAMPLE
    if is_hub_dataset(source):
        return str(source)
    path = Path(source)
    return path.resolve().name if path.name in ("", "..") else path.name


def get_format_suffix(path: Path) -> str:
    """Return the lower-case suffix that names the format: `.jsonl` for `shard.JSONL.gz`."""
    if path.suffix.lower() in COMPRESSION_SUFFIXES:
        path = Path(path.stem)
    return path.suffix.lower()


def list_text_files(source: DataSource) -> list[Path]:
    """Return the files of `source` if they are plain text, and otherwise an empty list."""
    if not isinstance(source, str | os.PathLike) or is_hub_dataset(source):
        return []
    return [path for path in list_data_files(Path(source)) if get_format_suffix(path) in TEXT_SUFFIXES]


def list_data_files(path: Path) -> list[Path]:
    """Return `path` itself, or in natural order the shards of a directory or glob pattern.

    An existing path is never a pattern, so `data[1].parquet` is that file.
    """
    if not os.path.lexists(path):
        shards = [match for match in _expand_glob(path) if match.is_file()]
        if not shards:
            raise InputError(f"{str(path)!r} does not exist")
    elif path.is_dir() and not is_saved_dataset(path):
        shards = _list_directory_shards(path)
    else:
        return [path]
    suffixes = sorted({get_format_suffix(shard) for shard in shards})
    if len(suffixes) > 1:
        raise InputError(
            f"{str(path)!r} has files of several formats, {quote_value(suffixes)}; select one with a glob pattern"
        )
    return sorted(shards, key=_get_natural_sort_key)


def _expand_glob(pattern: Path) -> list[Path]:
    """Match `pattern`, treating its existing directories literally. Without `*` or `?`, nothing matches."""
    if not re.search(r"[*?]", str(pattern)):
        return []
    root = next(parent for parent in pattern.parents if os.path.lexists(parent))
    # Unlike Path.glob, glob.glob skips hidden files, as a shell does.
    matches = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return [root / match for match in matches]


def _list_directory_shards(directory: Path) -> list[Path]:
    shards = [
        path
        for path in directory.glob("*")
        if get_format_suffix(path) in DATA_SUFFIXES
        and not path.name.lower().startswith((".", "_", "~$", "readme", "license"))
    ]
    if not shards:
        raise InputError(f"the directory {str(directory)!r} has no data files ({', '.join(DATA_SUFFIXES)})")
    matches_by_shard = [_SPLIT_NAME.findall(shard.name.lower()) for shard in shards]
    splits = sorted({matches[-1] for matches in matches_by_shard if matches})
    if len(splits) > 1:
        raise InputError(
            f"the directory {str(directory)!r} has the splits {splits}; "
            f"select one with a glob pattern, such as {str(directory / f'*{splits[0]}*')!r}"
        )
    return shards


def _get_natural_sort_key(path: Path) -> str:
    """Pad numbers, so that `part-2` sorts before `part-10`."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(path))
