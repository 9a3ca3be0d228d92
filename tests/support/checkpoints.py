"""Helpers that edit, calibrate and serve tiny checkpoints."""

import json
import shutil
from fnmatch import fnmatch

from safetensors.torch import load_file, save_file

import octavo
from tests import tiny


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def read_weights(directory):
    return {name: tensor.clone() for name, tensor in load_file(directory / "model.safetensors").items()}


def write_weights(directory, weights):
    save_file(weights, directory / "model.safetensors", {"format": "pt"})


def calibrate_quickly(model, output_directory, recipe="w8a16", **options):
    octavo.calibrate(
        model, output_directory, calibration="sample", calibration_samples=1, max_length=32, recipe=recipe, **options
    )
    return output_directory


def compute_short_logits(model, **load_options):
    return octavo.load(model, device="cpu", **load_options).compute_logits(tiny.sample_prompts(12)[0])


def save_changed_copy(source_directory, output_directory):
    """Copy a Llama checkpoint and change one embedding value, which a sampled fingerprint does not cover."""
    shutil.copytree(source_directory, output_directory, dirs_exist_ok=True)
    weights = read_weights(output_directory)
    weights["model.embed_tokens.weight"][0, 1] += 1
    write_weights(output_directory, weights)
    return output_directory


class FakeHub:
    """A replacement for `snapshot_download` that serves local directories, in the layout of the hub's cache."""

    def __init__(self, cache_directory):
        self.cache_directory = cache_directory
        self.commits = {}  # commit -> directory
        self.main = None
        self.requested_revisions = []

    def push(self, commit, directory):
        self.commits[commit] = directory
        self.main = commit

    def download(self, repository_id, *, revision, allow_patterns, tqdm_class):
        self.requested_revisions.append(revision)
        commit = revision or self.main
        snapshot = self.cache_directory / f"models--{repository_id.replace('/', '--')}" / "snapshots" / commit
        for path in self.commits[commit].rglob("*.*"):
            name = path.relative_to(self.commits[commit])
            if any(fnmatch(str(name), pattern) for pattern in allow_patterns):
                (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, snapshot / name)
        return str(snapshot)
