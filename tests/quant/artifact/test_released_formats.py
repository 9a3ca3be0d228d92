"""Artifacts and exports written by earlier releases open, verify, and give their stored outputs."""

import json
import shutil

import pytest
from safetensors.torch import load_file

import octavo
from tests import FIXTURES
from tests.support.files import edit_bytes, edit_json

RELEASE = FIXTURES / "release_0_3_0"
OUTPUTS = json.loads((RELEASE / "outputs.json").read_text())
MODEL_NAMES = sorted(path.name for path in RELEASE.iterdir() if path.is_dir() and path.name != "llama_float")

# Another CPU rounds floats differently, which can change single quantized values by 1 LSB. That affects some rows.
MEDIAN_ROW_TOLERANCE = 0.01
TOTAL_TOLERANCE = 0.03


@pytest.mark.parametrize(("version", "perplexity"), [(1, 4799), (2, 4584)])
def test_artifact_without_checksums_gives_stored_perplexity(version, perplexity):
    result = octavo.perplexity(FIXTURES / f"artifact_v{version}", "sample", windows=2, dtype="float32")
    assert result["perplexity"] == pytest.approx(perplexity, rel=0.005)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_release_0_3_0_model_gives_stored_outputs(name):
    model = octavo.load(RELEASE / name, device="cpu")
    expected = load_file(RELEASE / "logits.safetensors")[name]
    difference = model.compute_logits(OUTPUTS["input_ids"]) - expected
    assert difference.norm() < TOTAL_TOLERANCE * expected.norm()
    assert (difference.norm(dim=1) / expected.norm(dim=1)).median() < MEDIAN_ROW_TOLERANCE
    if model.is_causal:
        outputs = model.generate(OUTPUTS["prompts"], max_new_tokens=8)["outputs"]
        assert [output["tokens"] for output in outputs] == OUTPUTS["tokens"][name]


def flip_middle_bit(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize(
    ("name", "file_name", "corrupt"),
    [
        ("llama_artifact", "weights-000.safetensors", edit_bytes("weights-000.safetensors", flip_middle_bit)),
        ("llama_artifact", "qformat.json", edit_json("qformat.json", lambda content: content.update(gelu="tanh"))),
        ("llama_qlevel4", "graph.pt2", edit_bytes("graph.pt2", flip_middle_bit)),
        ("llama_qlevel3", "export.json", edit_json("export.json", lambda content: content.update(qlevel=2))),
    ],
)
def test_crc_checksums_detect_changed_file(name, file_name, corrupt, tmp_path):
    directory = shutil.copytree(RELEASE / name, tmp_path / name)
    corrupt(directory)
    with pytest.raises(octavo.InputError, match=f"{file_name} is missing or was changed"):
        octavo.load(directory)


def test_crc_checksums_accept_crlf_and_null_entry_of_subdirectory(tmp_path):
    directory = shutil.copytree(RELEASE / "llama_artifact", tmp_path / "artifact")
    edit_bytes("tokenizer.json", lambda content: content.replace(b"\n", b"\r\n"))(directory)
    (directory / "additional_chat_templates").mkdir()
    edit_json("qformat.json", lambda content: content["checksums"].update(additional_chat_templates=None))(directory)
    assert octavo.load(directory).fingerprint == octavo.load(RELEASE / "llama_artifact").fingerprint
