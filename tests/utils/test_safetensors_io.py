import errno

import pytest
import torch
from safetensors import SafetensorError

from octavo import InputError
from octavo.utils import safetensors_io
from octavo.utils.safetensors_io import StreamedTensors, list_tensors, map_tensors, read_tensors, write_tensors
from tests.support.files import limit_file_size

TENSORS = {"transposed": torch.arange(6.0).view(2, 3).T, "quantized": torch.tensor([-128, 127], dtype=torch.int8)}


@pytest.fixture
def path(tmp_path):
    write_tensors(tmp_path / "tensors.safetensors", TENSORS)
    return tmp_path / "tensors.safetensors"


def test_mapped_and_streamed_tensors_equal_written_tensors(path):
    sources = list_tensors(path)
    assert sources["transposed"].shape == (3, 2)
    for tensors in (read_tensors(path), map_tensors(sources), dict(StreamedTensors(sources))):
        torch.testing.assert_close(tensors, TENSORS, rtol=0, atol=0)


def test_written_file_has_default_permissions(path, tmp_path):
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_failed_write_names_path_and_keeps_existing_file(path):
    content = path.read_bytes()
    with limit_file_size(100_000), pytest.raises(OSError) as raised:
        write_tensors(path, {"large": torch.zeros(100_000)})
    assert raised.value.errno == errno.EFBIG
    assert raised.value.filename == str(path)
    assert path.read_bytes() == content
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("read", [read_tensors, list_tensors])
def test_missing_or_corrupt_file_raises_input_error(read, path):
    path.write_bytes(path.read_bytes()[:-1])
    for invalid_path in (path, path.with_name("missing"), path.parent):
        with pytest.raises(InputError, match=f"cannot read {invalid_path}"):
            read(invalid_path)


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.EIO, "Input/output error"),
        OSError("Input/output error (os error 5)"),
        SafetensorError("Could not read tensor: Input/output error (os error 5)"),
    ],
)
def test_transient_read_error_is_os_error_that_names_file(error, path, monkeypatch):
    def raise_error(*args, **kwargs):
        raise error

    entry = list_tensors(path)["quantized"]
    monkeypatch.setattr(safetensors_io, "safe_open", raise_error)
    with pytest.raises(OSError) as raised:
        entry.read()
    assert raised.value.errno == errno.EIO
    assert raised.value.filename == str(path)
