"""Exported programs compute what their artifact does, with and without Octavo."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import octavo
from tests import tiny
from tests.quant.export.program_outputs import PROMPTS, generate_tokens
from tests.support.exports import DOCUMENTED_PROMPT, calibrate_one_layer, run_documented_example
from tests.support.oracles import compute_kl, compute_logits

pytestmark = pytest.mark.slow

DECODER_BUCKET = {"tokens": 48, "sequences": 3, "context": 200}
ENCODER_BUCKET = {"tokens": 160}
# The cache layout of each exported qlevel. Llama's paged qlevel 3 program has a sliding-window test of its own.
CACHE_LAYOUTS = {
    "bert": {2: "paged", 3: "paged", 4: "paged"},
    "gptj": {1: "preallocated"},
    "llama": {2: "paged", 3: "preallocated", 4: "paged"},
}


def export_program(artifact, directory, qlevel, bucket=DECODER_BUCKET, **options):
    if qlevel != 4:
        options |= bucket
    result = octavo.export(artifact, directory, qlevel=qlevel, **options)
    assert result["difference"] <= 1e-5
    return directory


def load_artifact(artifact, qlevel):
    return octavo.load(artifact, qlevel=qlevel, device="cpu")


def compute_row_errors(actual, expected):
    return (actual - expected).norm(dim=1) / expected.norm(dim=1)


@pytest.fixture(scope="module")
def programs(one_layer_artifacts, tmp_path_factory):
    """Each export's directory by architecture and qlevel, with the outputs of a new process in DIRECTORY.pt."""
    directories = {}
    for architecture, layouts in CACHE_LAYOUTS.items():
        bucket = ENCODER_BUCKET if architecture == "bert" else DECODER_BUCKET
        for qlevel, cache in layouts.items():
            directory = tmp_path_factory.mktemp(architecture)
            export_program(one_layer_artifacts[architecture], directory, qlevel, bucket, cache=cache)
            directories[architecture, qlevel] = directory
    subprocess.run([sys.executable, "-m", "tests.quant.export.program_outputs", *directories.values()], check=True)
    return directories


@pytest.mark.parametrize(
    ("architecture", "qlevel"), [(name, qlevel) for name, layouts in CACHE_LAYOUTS.items() for qlevel in layouts]
)
def test_program_matches_artifact_in_new_process(architecture, qlevel, programs, one_layer_artifacts):
    artifact = one_layer_artifacts[architecture]
    logits, tokens = torch.load(f"{programs[architecture, qlevel]}.pt")
    model = load_artifact(artifact, qlevel)
    expected_logits = compute_logits(model, PROMPTS)
    expected_tokens = generate_tokens(model)
    if qlevel in (1, 4):
        tolerance = 1e-4 * expected_logits.abs().max() if qlevel == 1 else 0
        assert (logits - expected_logits).abs().max() <= tolerance
        assert tokens == expected_tokens
    else:
        float_logits = compute_logits(octavo.load(artifact.with_name("float"), device="cpu"), PROMPTS)
        expected_kl = compute_kl(float_logits, expected_logits, model.is_causal)
        assert compute_kl(float_logits, logits, model.is_causal) == pytest.approx(expected_kl, rel=0.2)
        assert sum(actual != expected for actual, expected in zip(tokens, expected_tokens)) <= 2


def test_static_shape_programs_run_without_octavo(programs, one_layer_artifacts):
    qlevels = (2, 3)
    paths = [programs["llama", qlevel] / "prefill.pt2" for qlevel in qlevels]
    subprocess.run([sys.executable, Path(__file__).with_name("run_without_octavo.py"), *paths], check=True)
    for qlevel, path in zip(qlevels, paths):
        assert ("_int_mm" in path.with_name("decode.txt").read_text()) == (qlevel == 3)
        logits = torch.load(f"{path.parent}.logits")
        expected = compute_logits(load_artifact(one_layer_artifacts["llama"], qlevel), [list(range(5, 53))])
        assert (logits - expected).norm() < 0.02 * expected.norm()


def test_documented_example_predicts_artifact_token(programs, one_layer_artifacts, tmp_path):
    (tmp_path / "static").symlink_to(programs["llama", 3])
    expected = compute_logits(load_artifact(one_layer_artifacts["llama"], 3), [DOCUMENTED_PROMPT])[-1].argmax()
    assert run_documented_example("static", tmp_path)["next_token"] == expected


def test_static_shape_programs_apply_sliding_window(tmp_path):
    artifact = calibrate_one_layer("mistral", tmp_path, sliding_window=8)
    program = octavo.load(export_program(artifact, tmp_path / "program", 3), device="cpu")
    model = load_artifact(artifact, 3)
    assert compute_row_errors(compute_logits(program, PROMPTS), compute_logits(model, PROMPTS)).quantile(0.75) < 1e-4
    differing = [actual != expected for actual, expected in zip(generate_tokens(program), generate_tokens(model))]
    assert sum(differing) <= 1


def test_static_context_beyond_dynamic_rope_length_raises_input_error(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 500.0, "factor": 4.0}
    artifact = calibrate_one_layer("llama", tmp_path, max_position_embeddings=128, rope_parameters=rope)
    with pytest.raises(octavo.InputError, match="--context 200 exceeds max_position_embeddings"):
        export_program(artifact, tmp_path / "program", 3)


@pytest.mark.parametrize(
    "recipe",
    [
        {"linear": {"format": "fp8-block"}, "attention": {"format": "fp8"}, "layers": {"*mlp*": {"format": "nvfp4"}}},
        {
            "linear": {"weight_only": True},
            "attention": {"probabilities": "int8"},
            "layers": {"*mlp*": {"format": "mxfp8", "weight_only": False}},
        },
    ],
    ids=["fp8-nvfp4", "w8a16-mxfp8"],
)
def test_programs_in_other_formats_match_artifact(recipe, tmp_path):
    artifact = calibrate_one_layer("llama", tmp_path, recipe)

    dynamic_program = octavo.load(export_program(artifact, tmp_path / "4", 4), device="cpu")
    errors = compute_row_errors(
        compute_logits(dynamic_program, PROMPTS), compute_logits(load_artifact(artifact, 4), PROMPTS)
    )
    assert errors.max() < 1e-6  # the float head's rounding depends on its weight's memory alignment

    # A 1-LSB difference affects its own token and later ones, so independent short prompts confine it to a few rows.
    # A wrong scale would affect every row.
    prompts = tiny.sample_prompts(*[6] * 16)
    static_program = octavo.load(export_program(artifact, tmp_path / "3", 3), device="cpu")
    errors = compute_row_errors(
        compute_logits(static_program, prompts), compute_logits(load_artifact(artifact, 3), prompts)
    )
    assert errors.quantile(0.75) < 1e-4


def test_qlevel_4_program_runs_loadgen_with_preallocated_cache(programs, one_layer_artifacts, tmp_path):
    program = programs["llama", 4]
    options = {"data": "sample", "samples": 3, "max_new_tokens": 4, "device": "cpu"}
    result = octavo.loadgen(program, tmp_path / "program_logs", cache="preallocated", **options)
    assert result["valid"]
    assert result == octavo.loadgen(one_layer_artifacts["llama"], tmp_path / "artifact_logs", **options)
