"""Loading artifacts: validation, checksums and the content hash."""

import contextlib
import dataclasses
import json
import shutil

import pytest
import torch
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import octavo
from octavo.quant.artifact import artifact as artifact_module
from octavo.quant.artifact.artifact import Artifact
from octavo.quant.artifact.provenance import remove_local_paths
from tests import FIXTURES, tiny
from tests.support.files import edit_bytes, edit_json, remove_checksums

V_SCALE = "model.layers.1.self_attn.v_scale"
TEMPLATE_FILE = "additional_chat_templates/tools.jinja"


@pytest.fixture
def directory(artifacts, tmp_path):
    return shutil.copytree(artifacts["llama"], tmp_path / "artifact")


def edit_qparams(change):
    def edit(directory):
        path = directory / "qparams.safetensors"
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        change(tensors)
        save_file(tensors, path)

    return edit


def edit_manifest(change):
    return edit_json("qformat.json", change)


def flip_last_bit(content):
    return content[:-1] + bytes([content[-1] ^ 1])


def rewrite_manifest(directory, artifact):
    shard_names = json.loads((directory / "qformat.json").read_text())["shards"]
    artifact.write_qparams_and_manifest(directory, shard_names)


def test_manifest_has_format_3_and_xxh3_of_each_file(directory):
    manifest = json.loads((directory / "qformat.json").read_text())
    assert manifest["format_version"] == 3
    for name in (*manifest["shards"], "qparams.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"):
        assert manifest["checksums"][name] == xxhash.xxh3_128_hexdigest((directory / name).read_bytes())


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (edit_qparams(lambda tensors: tensors.pop(V_SCALE)), V_SCALE),
        (edit_qparams(lambda tensors: tensors[V_SCALE].zero_()), "v_scale .*zero"),
        (edit_qparams(lambda tensors: tensors[V_SCALE].mul_(2)), "qparams.safetensors .* was changed"),
        (lambda directory: (directory / "weights-001.safetensors").unlink(), "weights-001"),
        (edit_bytes("weights-001.safetensors", lambda content: content[:-1]), "weights-001"),
        (edit_bytes("weights-001.safetensors", lambda content: b""), "weights-001"),
        (edit_bytes("weights-002.safetensors", flip_last_bit), "weights-002.safetensors .* was changed"),
        (lambda directory: (directory / "qformat.json").unlink(), "qformat.json"),
        (edit_bytes("qformat.json", lambda content: content[:-9]), "qformat.json is not valid JSON"),
        (edit_bytes("qformat.json", lambda content: b"[]"), "qformat.json is invalid"),
        (edit_manifest(lambda content: content.update(format_version=99)), "version 99"),
        (edit_manifest(lambda content: content.pop("format_version")), "qformat.json is invalid: format_version"),
        (edit_manifest(lambda content: content.pop("shards")), "qformat.json is invalid: shards"),
        (edit_manifest(lambda content: content["shards"].append("../other")), "not a path inside the directory"),
        (edit_manifest(lambda content: content["linears"]["lm_head"].update(format="float")), "lm_head .* float"),
        (edit_manifest(lambda content: content["linears"]["lm_head"].update(hadamard=32)), "qformat.json .* changed"),
        (edit_json("config.json", lambda content: content.update(rms_norm_eps=1.0)), "config.json .* was changed"),
        (lambda directory: tiny.build_tokenizer(False).save_pretrained(directory), "tokenizer.json .* was changed"),
    ],
)
def test_corrupt_artifact_raises_input_error(corrupt, message, directory):
    corrupt(directory)
    with pytest.raises(octavo.InputError, match=message):
        octavo.load(directory)


def test_uncommitted_artifact_raises_input_error(directory):
    (directory / "octavo_files.json").unlink()
    (directory / "octavo_incomplete").mkdir()
    with pytest.raises(octavo.InputError, match="is incomplete"):
        Artifact.load(directory)


def test_generation_config_provenance_readme_and_line_endings_are_editable(directory):
    (directory / "README.md").write_text("first version")
    rewrite_manifest(directory, Artifact.load(directory))
    (directory / "README.md").write_text("second version")
    edit_json("generation_config.json", lambda content: content.update(eos_token_id=7))(directory)
    edit_manifest(lambda content: content["provenance"].update(model="moved"))(directory)
    edit_bytes("config.json", lambda content: content.replace(b"\n", b"\r\n"))(directory)
    assert octavo.load(directory).checkpoint.stop_ids == [7]


def test_checksums_cover_subdirectories(directory):
    template_path = directory / TEMPLATE_FILE
    template_path.parent.mkdir()
    template_path.write_text("{{ messages }}")
    rewrite_manifest(directory, Artifact.load(directory))
    Artifact.load(directory)
    template_path.write_text("{{ tools }}")
    with pytest.raises(octavo.InputError, match=f"{TEMPLATE_FILE} is missing or was changed"):
        Artifact.load(directory)


def test_loading_without_weights_needs_only_manifest_and_qparams(directory):
    for path in directory.iterdir():
        if path.name not in ("qformat.json", "qparams.safetensors"):
            path.unlink()
    assert V_SCALE in Artifact.load(directory, weights=False).qparams.tensors
    edit_qparams(lambda tensors: tensors[V_SCALE].mul_(2))(directory)
    with pytest.raises(octavo.InputError, match="was changed"):
        Artifact.load(directory, weights=False)


@pytest.mark.parametrize("has_checksums", [True, False])
def test_content_hash_covers_every_weight_bit(has_checksums, directory):
    artifact = Artifact.load(directory)
    if not has_checksums:
        remove_checksums(directory)
    original_hash = Artifact.load(directory).content_hash
    assert Artifact.load(directory).content_hash == original_hash

    edit_bytes("weights-002.safetensors", flip_last_bit)(directory)
    if has_checksums:
        rewrite_manifest(directory, artifact)
    assert Artifact.load(directory).content_hash != original_hash


def test_content_hash_follows_qparams_schemes_and_replaced_weights(directory):
    artifact = Artifact.load(directory)
    qparams = artifact.qparams
    rotated_head = dataclasses.replace(qparams.linears["lm_head"], hadamard=32)
    changed_qparams = [
        qparams.with_tensors(qparams.tensors | {V_SCALE: qparams.tensors[V_SCALE] * 2}),
        dataclasses.replace(qparams, linears=qparams.linears | {"lm_head": rotated_head}),
        dataclasses.replace(qparams, gelu="tanh"),
        qparams.with_kv_format("fp8"),
    ]
    variants = [artifact, *(dataclasses.replace(artifact, qparams=changed) for changed in changed_qparams)]
    for value in (0.0, 1.0):
        weights = {**artifact.weights, "model.norm.weight": torch.full((128,), value)}
        variants.append(dataclasses.replace(artifact, weights=weights))
    assert len({variant.content_hash for variant in variants}) == len(variants)
    assert dataclasses.replace(artifact, provenance={}, recipe={}).content_hash == artifact.content_hash


def test_content_hash_does_not_read_weights_that_have_checksums(directory, monkeypatch):
    hashed_names = []

    def record_names(named_tensors):
        hashed_names.extend(name for name, _ in named_tensors)
        return ""

    monkeypatch.setattr(artifact_module, "hash_tensors", record_names)
    artifact = Artifact.load(directory)
    assert artifact.content_hash
    assert set(hashed_names) == artifact.qparams.tensors.keys()


def test_remove_local_paths_keeps_hub_name():
    local = {"model": "/home/a/llama", "calibration": "../b/c.jsonl", "retrained": {"data": "/d/e.txt", "steps": 3}}
    expected = {"model": "llama", "calibration": "c.jsonl", "retrained": {"data": "e.txt", "steps": 3}}
    assert remove_local_paths(local) == expected
    hub = {"model": "example/llama", "calibration": "sample", "retrained": True}
    assert remove_local_paths(hub) == hub


def test_stored_provenance_keeps_owner_of_hub_dataset(directory):
    labels = {"calibration": "example/news:3.0.0:train", "retrained": {"data": "example/wiki"}}
    artifact = Artifact.load(directory)
    artifact.provenance |= labels
    rewrite_manifest(directory, artifact)
    provenance = Artifact.load(directory).public_provenance
    assert {key: provenance[key] for key in labels} == labels


JSON_STRINGS = st.sampled_from(["float", "fp8", "static", "format"]) | st.text(max_size=3)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 200) | st.floats() | JSON_STRINGS,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(JSON_STRINGS, children, max_size=4),
)


@pytest.fixture(scope="module")
def unverified_directory(tmp_path_factory):
    return shutil.copytree(FIXTURES / "artifact_v2", tmp_path_factory.mktemp("unverified") / "artifact")


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(data=st.data())
def test_manifest_with_arbitrary_value_loads_or_raises_input_error(unverified_directory, data):
    manifest = json.loads((FIXTURES / "artifact_v2/qformat.json").read_text()) | {"checksums": {}}
    parent = manifest
    key = data.draw(st.sampled_from(list(parent)))
    while isinstance(parent[key], dict) and parent[key] and data.draw(st.booleans()):
        parent = parent[key]
        key = data.draw(st.sampled_from(list(parent)))
    parent[key] = data.draw(JSON_VALUES)
    (unverified_directory / "qformat.json").write_text(json.dumps(manifest))

    with contextlib.suppress(octavo.InputError):
        artifact = Artifact.load(unverified_directory)
        artifact.qparams.validate()
        assert artifact.content_hash
        assert isinstance(artifact.provenance, dict)
        assert isinstance(artifact.recipe, dict)
