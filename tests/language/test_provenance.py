"""Fingerprints, and the lookup of an artifact's float model."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import octavo
from octavo.language.checkpoint import Checkpoint
from tests import tiny
from tests.support.checkpoints import calibrate_quickly, save_changed_copy, update_json

RELEASE_FIXTURES = Path(__file__).parents[1] / "fixtures" / "release_0_3_0"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_float32_copy_in_memory_matches_16_bit_checkpoint(dtype, tmp_path):
    model = tiny.build_model("llama", tie_word_embeddings=True).to(dtype)
    provenance = Checkpoint.open(tiny.save_checkpoint(model, tmp_path)).get_provenance()
    assert Checkpoint.from_transformers(model.float()).matches_provenance(provenance)
    with torch.no_grad():
        model.lm_head.weight[-1, -2] *= 1 + 2**-20
    assert not Checkpoint.from_transformers(model).matches_provenance(provenance)


def test_fingerprint_covers_rope_frequencies(llama_directory):
    fingerprint = Checkpoint.open(llama_directory).fingerprint
    update_json(llama_directory / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 1e4})
    assert Checkpoint.open(llama_directory).fingerprint != fingerprint


def test_one_changed_weight_is_rejected(artifacts, checkpoints, tmp_path):
    changed = save_changed_copy(checkpoints["llama"], tmp_path / "changed")
    with pytest.raises(octavo.InputError, match="does not have the float weights"):
        octavo.load(artifacts["llama"]).load_float_checkpoint(changed)


def test_local_float_model_is_found_without_hub_access(llama_directory, hub, tmp_path):
    artifact = calibrate_quickly(llama_directory, tmp_path / "outputs" / "artifact")
    assert str(tmp_path) not in (artifact / "qformat.json").read_text()
    assert octavo.load(artifact).load_float_checkpoint().name == str(llama_directory)

    moved_directory = llama_directory.rename(tmp_path / "moved")
    with pytest.raises(octavo.InputError, match=r"cannot find the float model model .*--against"):
        octavo.load(artifact).load_float_checkpoint()

    sibling_directory = moved_directory.rename(artifact.parent / "model")
    assert octavo.load(artifact).load_float_checkpoint().name == str(sibling_directory)
    assert hub.requested_revisions == []


def test_released_artifact_finds_float_model_by_stored_path_and_fingerprint(checkpoints, tmp_path):
    artifact = shutil.copytree(RELEASE_FIXTURES / "llama_artifact", tmp_path / "artifact")
    float_directory = (RELEASE_FIXTURES / "llama_float").resolve()
    provenance = json.loads((artifact / "qformat.json").read_text())["provenance"]
    update_json(artifact / "qformat.json", provenance=provenance | {"model": str(float_directory)})
    model = octavo.load(artifact)
    assert model.load_float_checkpoint().name == str(float_directory)
    assert model.describe()["provenance"]["model"] == "llama_float"
    with pytest.raises(octavo.InputError, match="does not have the float weights"):
        model.load_float_checkpoint(checkpoints["llama"])
