"""transformers runs Octavo's compressed-tensors exports, and Octavo runs the library's own checkpoints."""

import json
import re
import shutil

import pytest
import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.transform import TransformConfig, apply_transform_config
from safetensors.torch import load_file, save_file

import octavo
from octavo.quant.export.formats import list_export_formats
from octavo.quant.graph.tracing import trace
from tests import tiny
from tests.support.exports import (
    DOCUMENTED_PROMPT,
    build_one_layer,
    calibrate_model,
    calibrate_one_layer,
    load_in_transformers,
    run_documented_example,
)
from tests.support.files import edit_json
from tests.support.oracles import compute_kl, compute_logits, compute_reference_logits

FORMAT = "compressed-tensors"
PROMPTS = tiny.sample_prompts(*[120] * 4)
FLOAT_CACHE = {"attention": {"format": "float"}}
MIXED_PRECISION = {"layers": {"*.[qkv]_proj": {"format": "fp8"}, "*.down_proj": {"format": "float"}}, "head": {}}
INT4 = FLOAT_CACHE | {"linear": {"format": "int4", "group_size": 64}}
HADAMARD = FLOAT_CACHE | {"linear": {"hadamard": 64}, "layers": {"*.down_proj": {"hadamard": 32}}}
LLAMA_RECIPES = ("folded", "w8a16", "w4a16", "fp8-static", "fp8-block", "mxfp8", "mxfp4", "nvfp4", "nvfp4-weights")
BFLOAT16_RECIPES = ("mxfp8", "mxfp4", "nvfp4", "nvfp4-weights")  # the library dequantizes these formats to bfloat16
LAYER = "model.layers.0.mlp.up_proj"


def export_with_recipe(architecture, recipe, tmp_path, **options):
    octavo.export(calibrate_one_layer(architecture, tmp_path, recipe), tmp_path / "export", format=FORMAT, **options)
    return tmp_path / "export"


def read_quantization_config(directory):
    return json.loads((directory / "config.json").read_text())["quantization_config"]


def edit_config(change):
    return edit_json("config.json", lambda content: change(content["quantization_config"]))


def edit_group(change):
    return edit_config(lambda config: change(next(iter(config["config_groups"].values()))))


def edit_tensors(change):
    def edit(directory):
        path = directory / "model.safetensors"
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        change(tensors)
        save_file(tensors, path)

    return edit


def set_tensor(suffix, tensor):
    return edit_tensors(lambda tensors: tensors.update({f"{LAYER}.{suffix}": tensor}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "recipe"),
    [
        *(("llama", name) for name in LLAMA_RECIPES),
        ("llama", FLOAT_CACHE | MIXED_PRECISION),
        ("llama", INT4),
        ("llama", HADAMARD),
        ("qwen3", "fp8"),
        ("gptj", "folded"),
        ("bert", FLOAT_CACHE | {"linear": {"scale": "static", "zero_point": True}}),
    ],
    ids=str,
)
def test_export_has_artifact_kl_in_transformers_and_in_octavo(architecture, recipe, tmp_path):
    config_changes = {"intermediate_size": 256, "tie_word_embeddings": True} if architecture == "llama" else {}
    float_model = build_one_layer(architecture, **config_changes)
    exported = tmp_path / "export"
    octavo.export(calibrate_model(float_model, tmp_path, recipe), exported, format=FORMAT)
    float_logits = compute_reference_logits(float_model, PROMPTS)

    def compute_kl_from_float(logits):
        return compute_kl(float_logits, logits, float_model.can_generate())

    artifact_kl = compute_kl_from_float(compute_logits(octavo.load(tmp_path / "artifact"), PROMPTS))
    dtype = torch.bfloat16 if recipe in BFLOAT16_RECIPES else torch.float32
    transformers_logits = compute_reference_logits(load_in_transformers(type(float_model), exported, dtype), PROMPTS)
    assert compute_kl_from_float(transformers_logits) == pytest.approx(artifact_kl, rel=0.2)
    assert compute_kl_from_float(compute_logits(octavo.load(exported), PROMPTS)) == pytest.approx(artifact_kl, rel=0.1)


@pytest.mark.parametrize(
    ("architecture", "recipe", "message"),
    [
        ("llama", "default", "at run time; the recipe `folded` can be exported"),
        ("llama", {}, "this INT8 KV cache"),
        ("llama", FLOAT_CACHE | {"linear": {"smoothing": 0.5}}, "at run time"),
        ("llama", FLOAT_CACHE | {"layers": {"*k_proj": {"format": "float"}}}, "which vLLM fuses"),
        ("llama", "fp8-block", "not a multiple of 128; the recipe `fp8` can be exported"),
        ("llama", FLOAT_CACHE | {"layers": {"*k_proj": {"hadamard": 64}}}, "different Hadamard rotations"),
        ("llama", FLOAT_CACHE | {"head": {"hadamard": 64}}, "vLLM applies none to the head"),
        ("qwen2", HADAMARD, "q_proj, because vLLM supports none in a layer with a bias"),
        ("gptj", "fp8", "--kv-format float"),
    ],
    ids=str,
)
def test_unsupported_artifact_raises_input_error(architecture, recipe, message, tmp_path):
    with pytest.raises(octavo.InputError, match=message):
        export_with_recipe(architecture, recipe, tmp_path)
    assert not (tmp_path / "export").exists()
    model = octavo.load(tmp_path / "artifact")
    assert list_export_formats(model.artifact.qparams, trace(model.checkpoint.model)) == ["pt2"]


def test_documented_example_applies_hadamard_rotation(tmp_path):
    export_with_recipe("llama", HADAMARD, tmp_path).rename(tmp_path / "checkpoint")
    expected = compute_logits(octavo.load(tmp_path / "artifact"), [DOCUMENTED_PROMPT])[-1].argmax()
    assert run_documented_example("checkpoint", tmp_path)["next_token"] == expected


def test_kv_cache_config_follows_vllm_rules_and_reports_per_tensor_scales(tmp_path):
    artifact = calibrate_one_layer("qwen2", tmp_path, "fp8")
    default_result = octavo.export(artifact, tmp_path / "tensor", format=FORMAT)
    head_result = octavo.export(artifact, tmp_path / "head", format=FORMAT, kv_scales="head")
    assert default_result["kv_scales"] == "tensor"
    assert "replaced by their maximum" in default_result["warnings"][0]
    assert head_result["warnings"] == []

    for name, strategy in (("tensor", "tensor"), ("head", "attn_head")):
        config = read_quantization_config(tmp_path / name)
        assert [group["targets"] for group in config["config_groups"].values()] == [["Linear"], ["Qwen2Attention"]]
        assert config["kv_cache_scheme"]["strategy"] == strategy
        assert config["kv_cache_scheme"]["symmetric"]
    tensor_scales = load_file(tmp_path / "tensor/model.safetensors")
    head_scales = load_file(tmp_path / "head/model.safetensors")
    for operand, num_heads in (("q", 4), ("k", 2), ("v", 2)):
        name = f"model.layers.0.self_attn.{operand}_scale"
        assert head_scales[name].shape == (num_heads, 1, 1)
        assert tensor_scales[name].tolist() == [head_scales[name].max()]
    expected = compute_logits(octavo.load(artifact), PROMPTS[:1])
    assert (compute_logits(octavo.load(tmp_path / "head"), PROMPTS[:1]) - expected).norm() < 1e-3 * expected.norm()


def test_targets_match_layer_names_of_vllm_gptj(tmp_path):
    recipe = FLOAT_CACHE | {"layers": {"*.[qkv]_proj": {"format": "fp8"}}, "head": {}}
    groups = read_quantization_config(export_with_recipe("gptj", recipe, tmp_path))["config_groups"].values()
    targets = {group["format"]: group["targets"] for group in groups}
    [pattern] = targets["float-quantized"]
    assert re.match(pattern.removeprefix("re:"), "transformer.h.0.attn.qkv_proj")
    assert not re.match(pattern.removeprefix("re:"), "transformer.h.0.attn.out_proj")
    assert "lm_head" in targets["int-quantized"]


def test_different_scales_for_shared_input_raise_input_error(tmp_path):
    exported = export_with_recipe("llama", FLOAT_CACHE | {"linear": {"scale": "static"}}, tmp_path)
    edit_tensors(lambda tensors: tensors[f"{LAYER}.input_scale"].mul_(2))(exported)
    with pytest.raises(octavo.InputError, match="different input scales"):
        octavo.load(exported)


def save_library_checkpoint(model, directory):
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tiny.save_checkpoint(model, directory)
    compressor.update_config(directory)
    return directory


def apply_library_w8a8(model):
    apply_quantization_config(model, QuantizationConfig(config_groups={"W8A8": ["Linear"]}, ignore=["re:.*head"]))
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            layer.weight_scale.data = layer.weight.abs().amax(1, keepdim=True) / 127.5


def build_transform_config(location="input", targets="Linear", **changes):
    """The config of llm-compressor's QuIP, with only the input rotation."""
    selection = {"targets": [targets], "ignore": ["lm_head"]}
    items = [selection | {"location": location}, selection | {"location": "weight_input", "inverse": True}]
    return {"config_groups": {"v": {"type": "hadamard", "head_dim": 64, "apply": items} | changes}}


def set_transform(**changes):
    return edit_config(lambda config: config.update(transform_config=build_transform_config(**changes)))


@pytest.fixture(scope="module")
def library_checkpoint(tmp_path_factory):
    """A W8A8 checkpoint written by compressed-tensors itself."""
    model = build_one_layer("llama")
    apply_library_w8a8(model)
    return save_library_checkpoint(model, tmp_path_factory.mktemp("w8a8"))


def test_library_hadamard_checkpoint_has_library_kl(tmp_path):
    model = build_one_layer("llama")
    float_logits = compute_reference_logits(model, PROMPTS)
    apply_transform_config(model, TransformConfig.model_validate(build_transform_config()))
    apply_library_w8a8(model)
    expected_kl = compute_kl(float_logits, compute_reference_logits(model, PROMPTS), True)
    save_library_checkpoint(model, tmp_path)
    kl = compute_kl(float_logits, compute_logits(octavo.load(tmp_path), PROMPTS), True)
    assert kl == pytest.approx(expected_kl, rel=0.2)

    set_tensor("v_input.weight", torch.eye(64))(tmp_path)
    with pytest.raises(octavo.InputError, match="is not Sylvester's Hadamard matrix"):
        octavo.load(tmp_path)


def test_library_w4a16_checkpoint_with_zero_points_has_library_logits(tmp_path):
    model = build_one_layer("llama", intermediate_size=256)
    apply_quantization_config(model, QuantizationConfig(config_groups={"W4A16_ASYM": ["Linear"]}, ignore=["lm_head"]))
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            layer.weight_scale.data.uniform_(0.02, 0.03)
            layer.weight_zero_point.data.random_(-8, 8)
    expected = compute_reference_logits(model, PROMPTS[:1])
    save_library_checkpoint(model, tmp_path)
    assert (compute_logits(octavo.load(tmp_path, qlevel=2), PROMPTS[:1]) - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.slow
def test_library_checkpoint_runs_on_int8_kernels_with_transformers_kl(library_checkpoint, tmp_path):
    float_logits = compute_reference_logits(build_one_layer("llama"), PROMPTS)
    transformers_model = transformers.AutoModelForCausalLM.from_pretrained(library_checkpoint)
    expected_kl = compute_kl(float_logits, compute_reference_logits(transformers_model, PROMPTS), True)
    model = octavo.load(library_checkpoint)
    assert compute_kl(float_logits, compute_logits(model, PROMPTS), True) == pytest.approx(expected_kl, rel=0.2)
    assert sum(node.target is torch.ops.octavo.linear.default for node in model.graph.graph.nodes) == 4
    assert model.artifact.provenance["model"] == library_checkpoint.name
    assert octavo.loadgen(model, tmp_path / "run", data="sample", samples=2, max_new_tokens=3)["valid"]


@pytest.mark.parametrize(
    "edit",
    [
        edit_config(lambda config: config.update(quantization_status="frozen")),
        edit_config(lambda config: config.update(sparsity_config={"format": "dense", "global_sparsity": 0.01})),
        edit_config(lambda config: config.update(config_groups={"W8A8": ["Linear"]})),
        edit_group(lambda group: group["weights"].update(type="INT", strategy=None, group_size=-1)),
        set_tensor("weight_zero_point", torch.zeros(192, 1, dtype=torch.int8)),
    ],
    ids=["frozen", "dense-sparsity", "preset", "inferred-strategy", "zero-zero-point"],
)
def test_equivalent_checkpoint_gives_same_logits(edit, library_checkpoint, tmp_path):
    directory = shutil.copytree(library_checkpoint, tmp_path / "edited")
    edit(directory)
    expected = compute_logits(octavo.load(library_checkpoint), PROMPTS[:1])
    assert torch.equal(compute_logits(octavo.load(directory), PROMPTS[:1]), expected)


DYNAMIC_ATTENTION_GROUP = {"targets": ["LlamaAttention"], "input_activations": {"strategy": "token", "dynamic": True}}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (edit_config(lambda config: config.update(quant_method="awq")), "awq"),
        (edit_config(lambda config: config.update(quantization_status="calibration")), "'calibration'"),
        (edit_config(lambda config: config.update(transform_config={"config_groups": {"v": {}}})), "transform_config"),
        (set_transform(type="random-hadamard"), "has type random-hadamard"),
        (set_transform(randomize=True), "randomize True"),
        (set_transform(location="output"), "location output"),
        (set_transform(head_dim=128), "divide the 192 input features"),
        (set_transform(targets="Embedding"), "'Embedding' .* is no linear layer"),
        (edit_config(lambda config: config.update(sparsity_config={"format": "sparse-24-bitmask"})), "sparsity_config"),
        (edit_config(lambda config: config.update(kv_cache_scheme={"type": "int"})), "kv_cache_scheme"),
        (edit_config(lambda config: config.update(kv_cache_scheme={"type": "float"})), "self_attn.k_scale"),
        (edit_config(lambda config: config.update(config_groups={"W9A9": ["Linear"]})), "W9A9"),
        (edit_config(lambda config: config.pop("config_groups")), "config_groups"),
        (edit_config(lambda config: config["config_groups"].update(extra=DYNAMIC_ATTENTION_GROUP)), "LlamaAttention"),
        (edit_config(lambda config: config.update(ignore=[])), "lm_head.weight_scale"),
        (edit_config(lambda config: config["ignore"].append("re:(")), "pattern '\\(' is invalid"),
        (edit_config(lambda config: config["ignore"].append("re:.*down_proj")), "down_proj.weight_scale is not used"),
        (edit_group(lambda group: group["weights"].update(num_bits=4)), "not implemented"),
        (edit_group(lambda group: group["input_activations"].update(symmetric=False)), "not implemented"),
        (edit_group(lambda group: group["input_activations"].update(strategy="tensor")), "not implemented"),
        (set_tensor("weight", torch.zeros(192, 128)), f"{LAYER}.weight"),
        (set_tensor("weight_scale", torch.ones(96, 2)), f"{LAYER}.weight_scale has shape"),
        (set_tensor("weight_zero_point", torch.ones(192, 1, dtype=torch.int8)), "weight_zero_point is not zero"),
        (set_tensor("weight_shape", torch.tensor([192, 64])), f"{LAYER}.weight_shape"),
        (set_tensor("weight_g_idx", torch.arange(128)), f"{LAYER}.weight_g_idx is not used"),
        (set_tensor("input_scale", torch.ones(1)), f"{LAYER}.input_scale is not used"),
        (set_tensor("smooth_factor", torch.ones(128)), f"{LAYER}.smooth_factor"),
    ],
)
def test_unsupported_checkpoint_raises_input_error(edit, message, library_checkpoint, tmp_path):
    directory = shutil.copytree(library_checkpoint, tmp_path / "edited")
    edit(directory)
    with pytest.raises(octavo.InputError, match=message):
        octavo.generate(directory, "The", max_new_tokens=1)
