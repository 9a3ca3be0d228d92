"""A KV cache with per-token scales, through the engine, the compiled graph's partitions and the exports."""

import pytest
import torch

import octavo
from octavo.quant.graph.tracing import trace
from octavo.quant.inductor.partition import compile_graph
from octavo.quant.lowering.lower import lower
from octavo.runtime.forward import run_forward
from tests import tiny
from tests.quant.inductor.eager import run_compiled_functions_eagerly
from tests.support.oracles import compute_kl, compute_logits

CPU = torch.device("cpu")
PROMPTS = tiny.sample_prompts(1, 63, 140)
KV_ONLY_RECIPE = {"linear": {"format": "float"}, "attention": {"scale": "token"}}


def calibrate(model, directory, recipe):
    tokenizer = tiny.build_tokenizer(model.can_generate())
    octavo.calibrate(model, directory, calibration="sample", calibration_samples=2, recipe=recipe, tokenizer=tokenizer)
    return directory


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    """Three blocks, so that the regions between their attentions repeat and are compiled."""
    model = tiny.build_model("llama", num_hidden_layers=3)
    return calibrate(model, tmp_path_factory.mktemp("token_scales"), {"attention": {"scale": "token"}})


def generate_tokens(model, prompts, **options):
    result = model.generate(prompts, max_new_tokens=6, stop_ids=[], **options)
    return [output["tokens"] for output in result["outputs"]]


@pytest.mark.parametrize("beams", [1, 2])
def test_tokens_are_independent_of_batching_and_cache_type(beams, artifact):
    model = octavo.load(artifact, device="cpu")
    expected = generate_tokens(model, PROMPTS, beams=beams)
    assert [generate_tokens(model, [prompt], beams=beams)[0] for prompt in PROMPTS] == expected
    for batching in ({"cache": "preallocated"}, {"step_tokens": 37}, {"cache_tokens": 192}):
        assert generate_tokens(model, PROMPTS, beams=beams, **batching) == expected


def test_bytes_per_token_includes_scales(artifact):
    shape = octavo.load(artifact, device="cpu").cache_shape
    assert shape.has_token_scales
    assert sum(tensor.nbytes for tensor in shape.allocate(3, 64, CPU)) == 3 * 64 * shape.bytes_per_token


def test_error_does_not_depend_on_calibrated_ranges(checkpoints, tmp_path):
    """Static scales that are 8 times too small would clip almost every value."""
    calibrate(tiny.build_model("llama"), tmp_path, KV_ONLY_RECIPE)
    expected = compute_logits(octavo.load(checkpoints["llama"], device="cpu"), PROMPTS)
    kl = compute_kl(expected, compute_logits(octavo.load(tmp_path, device="cpu"), PROMPTS), True)
    model = octavo.load(tmp_path, device="cpu")
    for key, tensor in model.artifact.qparams.tensors.items():
        if key.endswith(("k_scale", "v_scale")):
            model.artifact.qparams.tensors[key] = tensor / 8
    lowered = lower(
        trace(model.checkpoint.model), model.checkpoint.weights, model.artifact.qparams, 4, CPU, model.dtype
    )
    logits = torch.cat([run_forward(lowered.graph, lowered.cache, prompt, CPU) for prompt in PROMPTS])
    assert 0 < kl < 1e-4
    assert compute_kl(expected, logits, True) == pytest.approx(kl, rel=0.01)


@pytest.mark.parametrize(("kv_format", "dtype"), [("fp8", torch.float8_e4m3fn), ("float", torch.float32)])
def test_kv_format_override_keeps_logits_close(kv_format, dtype, artifact):
    expected = compute_logits(octavo.load(artifact, device="cpu"), PROMPTS)
    model = octavo.load(artifact, device="cpu", kv_format=kv_format)
    assert model.cache_shape.dtype == dtype
    assert model.cache_shape.has_token_scales == (kv_format == "fp8")
    assert 0 < compute_kl(expected, compute_logits(model, PROMPTS), True) < 0.005


def test_partitioned_graph_run_eagerly_matches_uncompiled_and_is_independent_of_phase(artifact, monkeypatch):
    run_compiled_functions_eagerly(monkeypatch)
    lowered = octavo.load(artifact, device="cpu").lowered
    graph = compile_graph(lowered.graph, lowered.cache)
    prefill_logits = run_forward(graph, lowered.cache, PROMPTS[2], CPU)
    decode_logits = run_forward(graph, lowered.cache, PROMPTS[2], CPU, num_decode_steps=3)
    torch.testing.assert_close(decode_logits, prefill_logits)  # only the float head rounds differently
    assert compute_kl(run_forward(lowered.graph, lowered.cache, PROMPTS[2], CPU), prefill_logits, True) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "qlevel", "bucket"),
    [("llama", 3, {"tokens": 8, "sequences": 2, "context": 64}), ("llama", 4, {}), ("bert", 3, {"tokens": 200})],
)
def test_exported_program_with_int4_weights_matches_artifact(architecture, qlevel, bucket, tmp_path):
    recipe = {"linear": {"format": "int4"}, "attention": {"scale": "token"}}
    artifact = calibrate(tiny.build_model(architecture, num_hidden_layers=1), tmp_path / "artifact", recipe)
    octavo.export(artifact, tmp_path / "program", qlevel=qlevel, **bucket)
    prompts = tiny.sample_prompts(30, 40)  # more rows than the bfloat16 INT4 kernel takes
    actual = compute_logits(octavo.load(tmp_path / "program", device="cpu"), prompts)
    expected = compute_logits(octavo.load(artifact, qlevel=qlevel, device="cpu"), prompts)
    # A 1-LSB difference affects a few rows, and a wrong scale would affect all.
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).median() < 1e-4
