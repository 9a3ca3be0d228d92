"""Single output files, which appear complete or not at all."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from octavo.errors import InputError
from octavo.utils.text_io import PathLike

logger = logging.getLogger(__name__)


def validate_output_file(path: PathLike | None, *, overwrite: bool) -> None:
    """Check, before any compute, that a command may write the file `path`."""
    if path is None:
        return
    path = Path(path)
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: the directory {path.parent} does not exist")
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it exists and is not a regular file")
    if path.exists() and not overwrite:
        raise InputError(f"{path} already exists; choose another --out, or pass --overwrite")


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `path` if the block succeeds. An `OSError` names `path`."""
    temporary_path = path.with_name(f".{path.stem}.incomplete{path.suffix}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="replace")


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def write_side_output(path: Path, text: str, *, overwrite: bool) -> str | None:
    """Write a file at a default path that the user did not choose, and return that path.

    The command's result does not depend on the file, so an existing file or a write error only logs a warning.
    """
    try:
        if path.exists() and not overwrite and path.read_text(encoding="utf-8", errors="replace") != text:
            logger.warning("%s already exists and was not replaced; pass --out or --overwrite", path)
            return None
        write_text(path, text)
    except OSError as error:
        logger.warning("cannot write %s: %s; pass --out to write elsewhere", path, error.strerror)
        return None
    return str(path)
