"""Editing, comparing and limiting the files that tests write."""

import json
import resource
from contextlib import contextmanager


def edit_json(name, change):
    """Return a function of a directory that calls `change` on the content of its JSON file `name`, and saves it."""

    def edit(directory):
        content = json.loads((directory / name).read_text())
        change(content)
        (directory / name).write_text(json.dumps(content))

    return edit


def edit_bytes(name, change):
    """Return a function of a directory that replaces the content of its file `name` with `change(content)`."""

    def edit(directory):
        (directory / name).write_bytes(change((directory / name).read_bytes()))

    return edit


def remove_checksums(directory, manifest="qformat.json"):
    edit_json(manifest, lambda content: content.pop("checksums"))(directory)


def read_directory(directory):
    """Return the bytes of every file below `directory`, by relative path."""
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


@contextmanager
def limit_file_size(max_bytes):
    """Simulate a full disk without privileges: a write beyond `max_bytes` of any file fails with EFBIG."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
