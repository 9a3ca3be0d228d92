"""Reading text and JSON files, compressed or not, with size limits and errors that name the file."""

import bz2
import gzip
import io
import json
import lzma
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from octavo.errors import InputError

PathLike = str | os.PathLike[str]

MAX_CONFIG_BYTES = 16 * 10**6
MAX_DATA_BYTES = 2 * 10**9  # of a data file that is read at once
MAX_LINE_CHARACTERS = 16 * 10**6
ENCODING_PREFIX_BYTES = 4  # enough to tell UTF-8, UTF-16 and UTF-32 apart
READ_CHUNK_CHARACTERS = 2**24


def _open_zstandard(path: Path) -> io.BufferedReader:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(path.open("rb"), "zstd"))


_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstandard,
}
COMPRESSION_SUFFIXES = tuple(_DECOMPRESSORS)


def read_text(path: Path, max_bytes: int = MAX_CONFIG_BYTES) -> str:
    """Read a whole file. `max_bytes` limits its size on disk, and its characters after decompression."""
    with _open_text(path) as file:
        file_size = path.stat().st_size
        # A pipe reports no size, and may be endless.
        limit = max_bytes if file_size > 0 else min(max_bytes, MAX_CONFIG_BYTES)
        chunks: list[str] = []
        num_characters = 0
        while max(file_size, num_characters) <= limit:
            chunk = file.read(READ_CHUNK_CHARACTERS)
            if not chunk:
                return "".join(chunks)
            chunks.append(chunk)
            num_characters += len(chunk)
        raise InputError(f"{path} is larger than {limit / 1e6:,.0f} MB, the limit for this file type")


def read_text_prefix(path: Path, num_characters: int) -> str:
    with _open_text(path) as file:
        return file.read(num_characters)


def read_lines(path: Path) -> Iterator[str]:
    """Read a file's lines lazily, without their line endings."""
    with _open_text(path) as file:
        lines = iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), "")
        for line_number, line in enumerate(lines, 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise InputError(
                    f"line {line_number} of {path} exceeds the limit of {MAX_LINE_CHARACTERS:,} characters"
                )
            yield line.removesuffix("\n")


def read_json(path: Path, max_bytes: int = MAX_CONFIG_BYTES) -> Any:
    return parse_json(read_text(path, max_bytes), str(path))


def parse_json(text: str, location: str) -> Any:
    """Parse JSON `text`. `location` names its source in an error message."""
    try:
        return json.loads(text)
    except RecursionError:
        raise InputError(f"{location} is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"{location} is not valid JSON: {error}") from error


@contextmanager
def open_binary(path: Path) -> Iterator[io.BufferedReader]:
    """Open a file for reading, and decompress it if its suffix is one of COMPRESSION_SUFFIXES."""
    open_decompressed = _DECOMPRESSORS.get(path.suffix.lower())
    try:
        with open_decompressed(path) if open_decompressed else path.open("rb") as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or repr(str(error))
        raise InputError(f"cannot read {path}: {reason}") from error


@contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    """Open a UTF-8, UTF-16 or UTF-32 file, with universal newlines and without its byte order mark."""
    try:
        with open_binary(path) as file:
            yield io.TextIOWrapper(file, json.detect_encoding(file.peek(ENCODING_PREFIX_BYTES)))
    except UnicodeError as error:
        raise InputError(f"{path} is not Unicode text ({error}); save it as UTF-8") from error
