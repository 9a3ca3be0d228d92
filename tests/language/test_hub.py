"""Revisions and errors of hub repositories, with a fake hub."""

from unittest import mock

import pytest
import torch
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

import octavo
from tests.support.checkpoints import calibrate_quickly, compute_short_logits, save_changed_copy

REPOSITORY = "example/tiny"
FIRST_COMMIT = "a" * 40
SECOND_COMMIT = "b" * 40


def test_revision_is_resolved_once_and_reused_for_float_weights(hub, checkpoints, tmp_path):
    hub.push(FIRST_COMMIT, checkpoints["llama"])
    model = octavo.load(REPOSITORY)
    hub.push(SECOND_COMMIT, save_changed_copy(checkpoints["llama"], tmp_path / "changed"))
    artifact = octavo.load(calibrate_quickly(model, tmp_path / "artifact"))
    provenance = artifact.describe()["provenance"]
    assert (provenance["model"], provenance["revision"]) == (REPOSITORY, FIRST_COMMIT)
    assert artifact.load_float_checkpoint().revision == FIRST_COMMIT
    assert artifact.load_float_checkpoint(REPOSITORY).revision == FIRST_COMMIT
    octavo.perplexity(artifact, "sample", against=REPOSITORY, window=16, windows=1)
    assert hub.requested_revisions[0] is None
    assert set(hub.requested_revisions[1:]) == {FIRST_COMMIT}


def test_revision_selects_commit(hub, checkpoints):
    hub.push(FIRST_COMMIT, checkpoints["llama"])
    hub.push(SECOND_COMMIT, checkpoints["gptj"])
    actual = compute_short_logits(REPOSITORY, revision=FIRST_COMMIT)
    assert torch.equal(actual, compute_short_logits(checkpoints["llama"]))


@pytest.mark.parametrize(
    ("error_class", "message"),
    [
        (GatedRepoError, "gated repository.*hf auth login"),
        (RepositoryNotFoundError, "private.*hf auth login"),
        (RevisionNotFoundError, "no revision 'v9'"),
    ],
)
def test_hub_error_raises_input_error_with_advice(error_class, message, monkeypatch):
    error = error_class("401 Client Error.", response=mock.Mock(headers={}))
    monkeypatch.setattr("octavo.language.hub.snapshot_download", mock.Mock(side_effect=error))
    with pytest.raises(octavo.InputError, match=message):
        octavo.load(REPOSITORY, revision="v9")


def test_revision_of_local_directory_raises_input_error(checkpoints):
    with pytest.raises(octavo.InputError, match="applies only to a hub repository"):
        octavo.load(checkpoints["llama"], revision="main")
