"""Reading `.pt2` files and `export.json`: invalid content is rejected before torch loads it."""

import json
import pickle
import shutil
import zipfile

import pytest
import torch

import octavo
from tests import FIXTURES
from tests.support.files import edit_json, remove_checksums

PROGRAM = FIXTURES / "release_0_3_0/llama_qlevel4"


@pytest.fixture
def directory(tmp_path):
    """A copy of a program whose checksums do not detect edits."""
    directory = shutil.copytree(PROGRAM, tmp_path / "program")
    remove_checksums(directory, "export.json")
    return directory


def rewrite_archive(directory, entry_suffix, edit, compression=zipfile.ZIP_STORED):
    with (
        zipfile.ZipFile(PROGRAM / "graph.pt2") as source,
        zipfile.ZipFile(directory / "graph.pt2", "w", compression) as target,
    ):
        for name in source.namelist():
            content = source.read(name)
            target.writestr(name, edit(content) if name.endswith(entry_suffix) else content)


@pytest.mark.parametrize(
    ("entry_suffix", "edit"),
    [
        ("sample_inputs/model.pt", lambda content: pickle.dumps(print)),
        ("weights_config.json", lambda content: content.replace(b'"use_pickle": false', b'"use_pickle": true', 1)),
        ("model.json", lambda content: content.replace(b"Symbol(", b"print(", 1)),
        ("model.json", lambda content: content.replace(b"torch.ops.aten.embedding.default", b"torch.os.getcwd")),
        ("model.json", lambda content: content.replace(b'"tokens"', b'"tokens=print()"')),
        ("model.json", lambda content: json.dumps(json.loads(content) | {"guards_code": ["print"]})),
    ],
)
def test_executable_content_is_rejected_before_torch_loads_it(entry_suffix, edit, directory, monkeypatch):
    rewrite_archive(directory, entry_suffix, edit)
    monkeypatch.delattr(torch.export, "load")
    with pytest.raises(octavo.InputError, match="could run code"):
        octavo.generate(directory, "The town")


def test_compressed_archive_raises_input_error(directory):
    rewrite_archive(directory, "model.json", lambda content: content, zipfile.ZIP_DEFLATED)
    with pytest.raises(octavo.InputError, match=r"graph\.pt2 is compressed"):
        octavo.generate(directory, "The town")


def test_truncated_archive_raises_input_error(directory):
    (directory / "graph.pt2").write_bytes((PROGRAM / "graph.pt2").read_bytes()[:-100])
    with pytest.raises(octavo.InputError, match=r"cannot read .*graph\.pt2"):
        octavo.generate(directory, "The town")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 3}, "format version 3"),
        ({"qlevel": 3}, "bucket must be null at qlevel 4"),
        ({"dtype": "torch.load"}, "export.json is invalid: dtype"),
        ({"cache": [2, 0, 32, "torch.int8"]}, "export.json is invalid: cache.1"),
        ({"bucket": {"tokens": 0, "sequences": 1, "context": 64, "cache": "paged"}}, "tokens must be an integer"),
    ],
)
def test_invalid_manifest_raises_input_error(changes, message, directory):
    edit_json("export.json", lambda content: content.update(changes))(directory)
    with pytest.raises(octavo.InputError, match=message):
        octavo.load(directory)


@pytest.mark.slow
def test_prompt_longer_than_bucket_context_raises_input_error():
    with pytest.raises(octavo.InputError, match=r"\b64\b"):
        octavo.generate(FIXTURES / "release_0_3_0/llama_qlevel3", [list(range(60))], max_new_tokens=20)
