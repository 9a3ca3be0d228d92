import gzip

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from octavo import InputError
from octavo.utils.text_io import read_lines, read_text

LINES = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n\ufeff"))


@settings(derandomize=True, deadline=None, database=None)
@given(
    lines=st.lists(LINES, max_size=5),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
def test_text_round_trips_in_any_unicode_encoding(tmp_path_factory, lines, newline, encoding):
    path = tmp_path_factory.getbasetemp() / "encoded.txt"
    path.write_bytes("".join(line + newline for line in lines).encode(encoding))
    assert list(read_lines(path)) == lines
    assert read_text(path) == "".join(line + "\n" for line in lines)


def test_size_limit_applies_after_decompression(tmp_path):
    text = "a" * 2 * 10**6
    (tmp_path / "text.gz").write_bytes(gzip.compress(text.encode()))
    assert read_text(tmp_path / "text.gz", max_bytes=len(text)) == text
    with pytest.raises(InputError, match="larger than 1 MB"):
        read_text(tmp_path / "text.gz", max_bytes=10**6)
