"""The on-disk cache of compiled packages: its key, and its recovery from corrupt entries."""

import shutil
import sys
from pathlib import Path

import pytest
import torch

import octavo
from octavo.ops.cpu.int8_gemm import has_int8_kernels
from octavo.quant.inductor import aoti_cache
from octavo.quant.inductor.aoti_cache import CompilationError, CompiledFunction, list_source_files
from tests import tiny

requires_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="g++ is not installed")
requires_int8_kernels = pytest.mark.skipif(not has_int8_kernels(), reason="only real INT8 kernels are compiled")

INPUT = torch.arange(12.0).view(3, 4)


def create_doubling_function(name="double", typical_num_rows=8):
    return CompiledFunction(lambda x: 2 * x, name=name, dynamic_dims=[{0: typical_num_rows}], overrides={})


@pytest.fixture(autouse=True)
def use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(aoti_cache, "get_cache_directory", lambda: tmp_path / "cache")


def test_cache_key_depends_on_function_and_static_input_properties():
    paths = [
        create_doubling_function().get_cache_path([INPUT]),
        create_doubling_function().get_cache_path([INPUT.double()]),
        create_doubling_function().get_cache_path([INPUT[:, :2]]),
        create_doubling_function(name="other").get_cache_path([INPUT]),
        create_doubling_function(typical_num_rows=2).get_cache_path([INPUT]),
    ]
    assert len(set(paths)) == len(paths)
    assert create_doubling_function().get_cache_path([INPUT[:2]]) == paths[0]


def test_cache_key_changes_when_any_source_file_changes(tmp_path, monkeypatch):
    package_copy = tmp_path / "octavo"
    for subpackage in ("ops", "quant/inductor"):
        shutil.copytree(aoti_cache.PACKAGE_DIRECTORY / subpackage, package_copy / subpackage)
    original_path = create_doubling_function().get_cache_path([INPUT])
    monkeypatch.setattr(aoti_cache, "PACKAGE_DIRECTORY", package_copy)
    paths = [create_doubling_function().get_cache_path([INPUT])]
    assert paths == [original_path]

    source_files = list_source_files()
    assert package_copy / "ops" / "cpu" / "int8_attention.py" in source_files
    for source_file in source_files:
        source_file.write_bytes(source_file.read_bytes() + b"\n")
        paths.append(create_doubling_function().get_cache_path([INPUT]))
    assert len(set(paths)) == len(paths)


@pytest.mark.slow
@requires_int8_kernels
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_cache_key_covers_every_source_file_that_compiled_functions_execute(architecture, tmp_path, monkeypatch):
    executed_files = set()

    def load_uncompiled(compiled_function, arguments):
        def run_and_record_files(inputs):
            sys.setprofile(lambda frame, event, argument: executed_files.add(frame.f_code.co_filename))
            try:
                outputs = compiled_function._module(inputs)
            finally:
                sys.setprofile(None)
            return [outputs] if torch.is_tensor(outputs) else outputs

        return run_and_record_files

    monkeypatch.setattr(CompiledFunction, "_load", load_uncompiled)
    num_layers = {"n_layer" if architecture == "gptj" else "num_hidden_layers": 3}  # so that a region repeats
    checkpoint = tiny.save_checkpoint(tiny.build_model(architecture, **num_layers), tmp_path / "float")
    octavo.calibrate(checkpoint, tmp_path / "artifact", calibration="sample", calibration_samples=2, max_length=32)
    model = octavo.load(tmp_path / "artifact", device="cpu", compile=True)
    model.compute_logits(tiny.sample_prompts(8)[0], model.engine_graph)

    package_files = {path for path in map(Path, executed_files) if path.is_relative_to(aoti_cache.PACKAGE_DIRECTORY)}
    assert aoti_cache.PACKAGE_DIRECTORY / "ops" / "cpu" / "int8_gemm.py" in package_files
    assert package_files <= set(list_source_files())


def test_missing_compiler_raises_compilation_error(monkeypatch):
    monkeypatch.setenv("CXX", "absent")
    with pytest.raises(CompilationError, match="compiler absent was not found"):
        create_doubling_function()(INPUT)


@requires_int8_kernels
def test_model_runs_uncompiled_without_compiler_unless_compile_is_requested(artifacts, monkeypatch, caplog):
    monkeypatch.setenv("CXX", "absent")
    monkeypatch.setattr("octavo.runtime.compilation.MIN_PARAMETERS_TO_COMPILE", 0)
    result = octavo.generate(artifacts["llama"], "The", device="cpu")
    assert "running uncompiled" in caplog.text
    assert result == octavo.generate(artifacts["llama"], "The", device="cpu", compile=False)
    with pytest.raises(octavo.InputError, match="compiler absent was not found"):
        octavo.generate(artifacts["llama"], "The", device="cpu", compile=True)


@pytest.fixture(scope="module")
def package_bytes(tmp_path_factory):
    """The doubling function's package, compiled once."""
    cache_directory = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(aoti_cache, "get_cache_directory", lambda: cache_directory)
        assert torch.equal(create_doubling_function()(INPUT)[0], 2 * INPUT)
    (package_path,) = cache_directory.iterdir()
    return package_path.read_bytes()


def invert_middle_byte(content):
    corrupt_content = bytearray(content)
    corrupt_content[len(content) // 2] ^= 0xFF
    return corrupt_content


@requires_compiler
@pytest.mark.slow
@pytest.mark.parametrize(
    ("modify_content", "expected_compile_count"),
    [
        pytest.param(lambda content: content, 0, id="intact"),
        pytest.param(lambda content: b"", 1, id="empty"),
        pytest.param(lambda content: content[: len(content) // 2], 1, id="truncated"),
        pytest.param(lambda content: content[:-1], 1, id="last_byte_missing"),
        pytest.param(invert_middle_byte, 1, id="corrupt"),
    ],
)
def test_cache_entry_is_rebuilt_only_if_corrupt(package_bytes, modify_content, expected_compile_count, monkeypatch):
    compiled_paths = []

    def write_package(program, package_path, inductor_configs):
        compiled_paths.append(package_path)
        Path(package_path).write_bytes(package_bytes)

    monkeypatch.setattr("torch._inductor.aoti_compile_and_package", write_package)
    function = create_doubling_function()
    path = function.get_cache_path([INPUT])
    path.parent.mkdir()
    path.write_bytes(modify_content(package_bytes))

    assert torch.equal(function(INPUT)[0], 2 * INPUT)
    assert len(compiled_paths) == expected_compile_count
    assert path.read_bytes() == package_bytes
    assert list(path.parent.iterdir()) == [path]
