"""Single output files are complete or absent."""

import errno

import pytest

from octavo import InputError
from octavo.utils.output_file import replace_atomically, validate_output_file, write_side_output


def test_failed_write_names_the_file_and_keeps_the_earlier_one(tmp_path):
    path = tmp_path / "report.html"
    path.write_text("earlier")
    with pytest.raises(OSError, match=r"/report\.html"), replace_atomically(path) as temporary_path:
        temporary_path.write_text("trunc")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "earlier"


def test_existing_file_needs_overwrite(tmp_path):
    path = tmp_path / "accuracy.txt"
    path.write_text("earlier")
    with pytest.raises(InputError, match="--overwrite"):
        validate_output_file(path, overwrite=False)
    assert write_side_output(path, "new", overwrite=False) is None
    assert path.read_text() == "earlier"
    assert write_side_output(path, "new", overwrite=True) == str(path)
    assert path.read_text() == "new"
