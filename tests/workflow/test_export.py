"""The `export` command: options, published files, resuming and a full disk."""

import errno
import json
import shutil
from types import SimpleNamespace

import pytest
import transformers

import octavo
from octavo.quant.export.pt2 import program
from tests import FIXTURES, tiny
from tests.support.files import edit_bytes, limit_file_size, read_directory

RELEASE = FIXTURES / "release_0_3_0"
RELEASED_ARTIFACT = RELEASE / "llama_artifact"
STATIC_OPTIONS = {"qlevel": 1, "tokens": 16, "sequences": 2, "context": 64}
GENERATION_SETTINGS = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "pad_token_id": 1, "eos_token_id": [0, 7]}
CHAT_TEMPLATES = {"default": "{{ messages[0].content }}", "tool_use": "{{ tools }}"}


@pytest.fixture(scope="module")
def chat_artifact(tmp_path_factory):
    """An artifact that both formats accept, from a checkpoint with two chat templates and sampling settings."""
    root = tmp_path_factory.mktemp("chat")
    checkpoint = tiny.save_checkpoint(tiny.build_model("llama", num_hidden_layers=1), root / "float")
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    tokenizer.chat_template = CHAT_TEMPLATES
    tokenizer.save_pretrained(checkpoint)
    transformers.GenerationConfig(**GENERATION_SETTINGS).save_pretrained(checkpoint)
    octavo.calibrate(checkpoint, root / "artifact", calibration="sample", calibration_samples=2, recipe="w8a16")
    return root / "artifact"


@pytest.fixture(scope="module")
def exports(chat_artifact):
    """The result of an uninterrupted export in each format."""
    formats = ("pt2", "compressed-tensors")
    return {name: octavo.export(chat_artifact, chat_artifact.parent / name, format=name) for name in formats}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "onnx2"}, "format must be one of"),
        ({"cache": "ring"}, "cache must be one of"),
        ({"qlevel": 3, "tokens": 0}, "tokens must be an integer"),
        ({"qlevel": 3, "context": float("nan")}, "context must be an integer"),
        ({"qlevel": 3, "sequences": 1.5}, "sequences must be an integer"),
        ({"format": "compressed-tensors", "kv_scales": "channel"}, "kv_scales must be one of"),
        ({"kv_scales": "head"}, "applies only to compressed-tensors"),
        ({"format": "onnx"}, "only INT8 encoders, not a decoder"),
        ({"format": "onnx", "dtype": "bfloat16"}, "does not apply to onnx"),
        ({"tokens": 16}, "only to pt2 programs at qlevels 1 to 3"),
        ({"format": "compressed-tensors", "qlevel": 3}, "does not apply to compressed-tensors"),
    ],
)
def test_invalid_option_raises_input_error(options, message, tmp_path):
    with pytest.raises(octavo.InputError, match=message):
        octavo.export(RELEASED_ARTIFACT, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("export_format", ["pt2", "compressed-tensors"])
def test_export_keeps_chat_templates_and_generation_config(export_format, exports):
    directory = exports[export_format]["folder"]
    assert transformers.AutoTokenizer.from_pretrained(directory).chat_template == CHAT_TEMPLATES
    generation_config = transformers.GenerationConfig.from_pretrained(directory)
    assert {key: getattr(generation_config, key) for key in GENERATION_SETTINGS} == GENERATION_SETTINGS


@pytest.mark.slow
@pytest.mark.parametrize("export_format", ["pt2", "compressed-tensors"])
def test_export_lists_its_files_and_holds_no_local_path(export_format, exports, chat_artifact):
    files = read_directory(chat_artifact.parent / export_format)
    assert exports[export_format]["files"] == sorted(files.keys() - {"octavo_files.json"})
    for name, content in files.items():
        assert str(chat_artifact.parent).encode() not in content, name
        assert octavo.__path__[0].encode() not in content, name


@pytest.mark.slow
def test_program_checksums_cover_chat_templates(exports, tmp_path):
    directory = shutil.copytree(exports["pt2"]["folder"], tmp_path / "program")
    edit_bytes("additional_chat_templates/tool_use.jinja", lambda content: content + b"!")(directory)
    with pytest.raises(octavo.InputError, match=r"tool_use\.jinja is missing or was changed"):
        octavo.load(directory)


@pytest.mark.slow
def test_export_of_released_artifact_drops_absolute_model_path(tmp_path):
    assert "/models/llama_float" in (RELEASED_ARTIFACT / "qformat.json").read_text()
    result = octavo.export(RELEASED_ARTIFACT, tmp_path)
    manifest = json.loads((tmp_path / "export.json").read_text())
    assert manifest["format_version"] == 2
    assert manifest["artifact"]["provenance"]["model"] == "llama_float"
    assert result.keys() >= set(json.loads((RELEASE / "json_keys.json").read_text())["export"])


@pytest.mark.slow
def test_interrupted_export_resumes_and_equals_uninterrupted_export(chat_artifact, tmp_path, monkeypatch):
    expected = octavo.export(chat_artifact, tmp_path / "expected", **STATIC_OPTIONS)
    assert expected["bucket"] == {"tokens": 16, "sequences": 2, "context": 64, "cache": "paged"}
    save_program = program.save_program
    attempted_names = []

    def interrupt_second_save(exported, path):
        attempted_names.append(path.stem)
        if len(attempted_names) == 2:
            raise KeyboardInterrupt
        save_program(exported, path)

    monkeypatch.setattr(program, "save_program", interrupt_second_save)
    out = tmp_path / "resumed"
    with pytest.raises(KeyboardInterrupt):
        octavo.export(chat_artifact, out, **STATIC_OPTIONS)
    with pytest.raises(octavo.InputError, match="is incomplete"):
        octavo.load(out)
    with pytest.raises(octavo.InputError, match="unfinished job with a different bucket"):
        octavo.export(chat_artifact, out, **STATIC_OPTIONS | {"tokens": 8})

    assert octavo.export(chat_artifact, out, **STATIC_OPTIONS) == expected | {"folder": str(out)}
    assert attempted_names == ["prefill", "decode", "decode"]
    assert read_directory(out) == read_directory(tmp_path / "expected")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("export_format", "file_name"), [("pt2", "graph.pt2"), ("compressed-tensors", "model.safetensors")]
)
def test_failed_write_raises_os_error_that_names_file(export_format, file_name, chat_artifact, tmp_path):
    with limit_file_size(300_000), pytest.raises(OSError) as raised:
        octavo.export(chat_artifact, tmp_path / "out", format=export_format)
    assert raised.value.errno == errno.EFBIG
    assert raised.value.filename.startswith(str(tmp_path / "out"))
    assert raised.value.filename.endswith(file_name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("export_format", ["pt2", "compressed-tensors"])
def test_insufficient_free_space_is_detected_before_export(export_format, chat_artifact, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=500_000))
    with pytest.raises(OSError, match=r"0\.5 MB is free") as raised:
        octavo.export(chat_artifact, tmp_path / "out", format=export_format)
    assert raised.value.errno == errno.ENOSPC
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_overwrite_replaces_earlier_export_and_keeps_user_file(exports, chat_artifact, tmp_path):
    out = shutil.copytree(exports["pt2"]["folder"], tmp_path / "out")
    (out / "README.md").write_text("model card")
    with pytest.raises(octavo.InputError, match="not empty"):
        octavo.export(chat_artifact, out, format="compressed-tensors")
    octavo.export(chat_artifact, out, format="compressed-tensors", overwrite=True)
    expected_files = read_directory(chat_artifact.parent / "compressed-tensors") | {"README.md": b"model card"}
    assert read_directory(out) == expected_files


def test_export_into_source_artifact_raises_input_error(chat_artifact, tmp_path):
    artifact = shutil.copytree(chat_artifact, tmp_path / "artifact")
    with pytest.raises(octavo.InputError, match="is the artifact"):
        octavo.export(artifact, artifact, format="compressed-tensors", overwrite=True)
    assert read_directory(artifact) == read_directory(chat_artifact)
