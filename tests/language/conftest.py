import shutil

import huggingface_hub.constants
import pytest

from tests.support.checkpoints import FakeHub


@pytest.fixture
def llama_directory(checkpoints, tmp_path):
    """A copy of the tiny Llama checkpoint that a test may edit."""
    return shutil.copytree(checkpoints["llama"], tmp_path / "model")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    fake_hub = FakeHub(tmp_path / "hub_cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))  # no local model is indexed yet
    monkeypatch.setattr("octavo.language.hub.snapshot_download", fake_hub.download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(fake_hub.cache_directory))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return fake_hub
