"""Layouts of weight files and tensor names. Each tensor is used, known to be unused, or rejected by name."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import octavo
from tests import tiny
from tests.support.checkpoints import calibrate_quickly, compute_short_logits, read_weights, update_json, write_weights
from tests.support.oracles import assert_same_logits

HEAD = "lm_head.weight"
EMBEDDING = "model.embed_tokens.weight"
DOWN_PROJ = "model.layers.1.mlp.down_proj.weight"
PROMPTS = tiny.sample_prompts(20)


@pytest.fixture(scope="module")
def expected_logits(checkpoints):
    return {architecture: compute_short_logits(checkpoints[architecture]) for architecture in tiny.ARCHITECTURES}


def convert_to_pickle(directory):
    for path in list(directory.glob("model*")):
        target = directory / ("pytorch_" + path.name.replace("safetensors", "bin"))
        if path.suffix == ".json":
            target.write_text(path.read_text().replace('"model-', '"pytorch_model-').replace("safetensors", "bin"))
        else:
            torch.save(load_file(path), target)
        path.unlink()


@pytest.mark.parametrize(("max_shard_size", "use_pickle"), [("200KB", False), ("1GB", True), ("200KB", True)])
def test_file_layout_matches_transformers(max_shard_size, use_pickle, tmp_path):
    reference = tiny.build_model("llama", tie_word_embeddings=True)
    tiny.save_checkpoint(reference, tmp_path, max_shard_size=max_shard_size)
    if use_pickle:
        convert_to_pickle(tmp_path)
    assert_same_logits(octavo.load(tmp_path, dtype="float32"), reference, PROMPTS)


def test_transformers_weights_key_selects_weight_file(llama_directory, expected_logits):
    (llama_directory / "model.safetensors").rename(llama_directory / "other.safetensors")
    update_json(llama_directory / "config.json", transformers_weights="other.safetensors")
    assert torch.equal(compute_short_logits(llama_directory), expected_logits["llama"])


def test_mlperf_reference_bert_layout_matches_transformers(tmp_path):
    reference = tiny.build_model("bert")
    vocabulary = tiny.build_tokenizer(False).get_vocab()
    config = {key: value for key, value in reference.config.to_dict().items() if key != "model_type"}
    (tmp_path / "bert_config.json").write_text(json.dumps(config))
    (tmp_path / "vocab.txt").write_text("\n".join(sorted(vocabulary, key=vocabulary.get)))
    torch.save(reference.state_dict(), tmp_path / "model.pytorch", _use_new_zipfile_serialization=False)
    model = octavo.load(tmp_path, dtype="float32")
    assert_same_logits(model, reference, PROMPTS)
    expected_ids = [vocabulary[token] for token in ("[CLS]", "the", "bridge", "[SEP]")]
    assert model.checkpoint.tokenizer("The Bridge").input_ids == expected_ids


@pytest.mark.parametrize("stored", ["embedding", "head", "both equal", "both different"])
def test_tied_head_layout_matches_transformers(stored, llama_directory, tmp_path):
    weights = read_weights(llama_directory)
    if stored == "embedding":
        del weights[HEAD]
    elif stored == "head":
        del weights[EMBEDDING]
    elif stored == "both equal":
        weights[HEAD] = weights[EMBEDDING].clone()
    write_weights(llama_directory, weights)
    update_json(llama_directory / "config.json", tie_word_embeddings=True)
    reference = transformers.LlamaForCausalLM.from_pretrained(llama_directory)
    model = octavo.load(llama_directory, dtype="float32")
    assert_same_logits(model, reference, PROMPTS)
    assert model.checkpoint.has_tied_head == (stored != "both different")
    artifact = calibrate_quickly(model, tmp_path / "artifact")
    assert_same_logits(octavo.load(artifact, dtype="float32"), reference, PROMPTS, tolerance=0.05)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "model.", "base_model.model."])
def test_name_prefix_does_not_change_logits(architecture, prefix, checkpoints, expected_logits, tmp_path):
    directory = shutil.copytree(checkpoints[architecture], tmp_path / "model")
    weights = {}
    for name, tensor in read_weights(directory).items():
        base_model_name = name.removeprefix("model.").removeprefix("transformer.").removeprefix("bert.")
        weights[prefix + name if prefix else base_model_name] = tensor
    write_weights(directory, weights)
    assert torch.equal(compute_short_logits(directory), expected_logits[architecture])


@pytest.mark.parametrize(
    ("architecture", "unused_names"),
    [
        ("llama", ["model.layers.0.self_attn.rotary_emb.inv_freq"]),
        ("gptj", ["transformer.h.0.attn.bias", "h.1.attn.masked_bias"]),
        ("bert", ["bert.embeddings.position_ids", "bert.pooler.dense.weight", "cls.predictions.bias"]),
    ],
)
def test_legacy_names_and_known_buffers_do_not_change_logits(
    architecture, unused_names, checkpoints, expected_logits, tmp_path
):
    directory = shutil.copytree(checkpoints[architecture], tmp_path / "model")
    weights = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): tensor
        for name, tensor in read_weights(directory).items()
    }
    write_weights(directory, weights | {name: torch.ones(4, dtype=torch.int64) for name in unused_names})
    assert torch.equal(compute_short_logits(directory), expected_logits[architecture])


@pytest.mark.parametrize(
    ("name", "dtype", "message"),
    [
        ("model.layers.0.self_attn.q_proj.bias", torch.float32, r"does not use: .*q_proj\.bias"),  # Qwen2
        ("model.layers.0.self_attn.q_norm.weight", torch.float32, "q_norm"),  # Qwen3
        ("model.layers.0.self_attn.q_proj.lora_A.weight", torch.float32, "lora_A.*merge"),
        (f"{DOWN_PROJ}_scale", torch.float32, "weight_scale.*quantized"),
        (DOWN_PROJ, torch.int8, "down_proj.* dtype I8"),
        (DOWN_PROJ, torch.float8_e4m3fn, "down_proj.* dtype F8_E4M3"),
        (f"module.{DOWN_PROJ}", torch.float32, "twice"),
    ],
)
def test_unusable_tensor_raises_input_error(name, dtype, message, llama_directory):
    weights = read_weights(llama_directory)
    write_weights(llama_directory, weights | {name: weights[DOWN_PROJ].to(dtype, copy=True)})
    with pytest.raises(octavo.InputError, match=message):
        compute_short_logits(llama_directory)


def test_classifier_checkpoint_raises_input_error(tmp_path):
    config = tiny.build_model("llama", tie_word_embeddings=True).config
    transformers.LlamaForSequenceClassification(config).save_pretrained(tmp_path)
    with pytest.raises(octavo.InputError, match=r"LlamaForSequenceClassification.*score\.weight"):
        compute_short_logits(tmp_path)


def test_untied_base_model_raises_input_error():
    with pytest.raises(octavo.InputError, match="no LM head"):
        compute_short_logits(tiny.build_model("llama").model)


def test_nested_state_dict_raises_input_error(llama_directory):
    torch.save({"state_dict": read_weights(llama_directory)}, llama_directory / "pytorch_model.bin")
    (llama_directory / "model.safetensors").unlink()
    with pytest.raises(octavo.InputError, match="flat state dict, but 'state_dict'"):
        compute_short_logits(llama_directory)


@pytest.mark.parametrize(
    ("index", "message"), [([], "corrupt"), ({"weight_map": {HEAD: "../a.safetensors"}}, "outside its directory")]
)
def test_invalid_shard_index_raises_input_error(index, message, llama_directory):
    (llama_directory / "model.safetensors").unlink()
    (llama_directory / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(octavo.InputError, match=message):
        compute_short_logits(llama_directory)


def test_pickled_object_is_not_executed(llama_directory, tmp_path):
    marker = tmp_path / "marker"

    class MarkerWriter:
        def __reduce__(self):
            return marker.touch, ()

    (llama_directory / "model.safetensors").unlink()
    torch.save({"weight": MarkerWriter()}, llama_directory / "pytorch_model.bin")
    with pytest.raises(octavo.InputError, match="objects other than tensors"):
        compute_short_logits(llama_directory)
    assert not marker.exists()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_weight_raises_input_error(value, llama_directory, tmp_path):
    weights = read_weights(llama_directory)
    weights[DOWN_PROJ][0, 0] = value
    write_weights(llama_directory, weights)
    with pytest.raises(octavo.InputError, match=DOWN_PROJ):
        compute_short_logits(llama_directory)
    with pytest.raises(octavo.InputError, match=r"layers\.1\.mlp\.down_proj"):
        calibrate_quickly(llama_directory, tmp_path / "artifact")
    assert not (tmp_path / "artifact" / "qformat.json").exists()
