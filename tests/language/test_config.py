"""Each config key that changes results is applied or rejected by name."""

import json
import shutil

import pytest
import transformers

import octavo
from tests import tiny
from tests.support.checkpoints import compute_short_logits, update_json
from tests.support.oracles import assert_same_logits

ROPE_SCALING = {key: value for key, value in tiny.LLAMA3_ROPE.items() if key not in ("rope_type", "rope_theta")}


@pytest.mark.parametrize(
    "values",
    [
        {"architectures": ["LLaMAForCausalLM"]},
        {"architectures": ["LlamaModel"]},
        {"architectures": None},
        {"rope_parameters": None, "rope_theta": 777.0, "rope_scaling": None},
        {"rope_parameters": None, "rope_theta": 777.0, "rope_scaling": ROPE_SCALING | {"type": "llama3"}},
        {"sliding_window": None, "rope_interleaved": False, "is_causal": True, "pretraining_tp": 2},
        {"sliding_window": 4096},
        {"sliding_window": 8, "layer_types": ["full_attention"] * 2},
    ],
)
def test_config_variant_matches_transformers(values, llama_directory):
    update_json(llama_directory / "config.json", **values)
    reference = transformers.LlamaForCausalLM.from_pretrained(llama_directory)
    assert_same_logits(octavo.load(llama_directory, dtype="float32"), reference, tiny.sample_prompts(70))


@pytest.mark.parametrize(
    ("architecture", "values", "message"),
    [
        ("llama", {"model_type": "mamba"}, "mamba"),
        ("llama", {"rope_parameters": {"rope_type": "proportional", "rope_theta": 1e4}}, "proportional"),
        ("llama", {"rope_parameters": None, "rope_theta": 0}, "rope_theta"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ("llama", {"compression_config": {"quant_method": "gptq"}}, "compression_config"),
        ("llama", {"sliding_window": 16}, "sliding_window"),
        ("llama", {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 16}, "layer_types"),
        ("llama", {"attention_chunk_size": 16}, "attention_chunk_size"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ("llama", {"residual_multiplier": 0.22}, "residual_multiplier"),
        ("llama", {"intermediate_size": 64}, "gate_proj.weight"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("llama", {"num_hidden_layers": 3}, "lacks model.layers.2"),
        ("llama", {"num_hidden_layers": 1}, "does not use: model.layers.1"),
        ("llama", {"num_hidden_layers": 10**9}, "1024"),
        ("llama", {"vocab_size": -1}, "config of .* is invalid"),
        ("gptj", {"activation_function": "relu"}, "relu"),
        ("gptj", {"rope_theta": 5e5}, "rope_theta"),
        ("gptj", {"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_scaling"),
        ("bert", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("bert", {"is_causal": True}, "is_causal"),
        ("bert", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
    ],
)
def test_unsupported_config_raises_input_error(architecture, values, message, checkpoints, tmp_path):
    directory = shutil.copytree(checkpoints[architecture], tmp_path / "model")
    update_json(directory / "config.json", **values)
    with pytest.raises(octavo.InputError, match=message):
        compute_short_logits(directory)


@pytest.mark.parametrize("has_base_model", [True, False])
def test_adapter_files_raise_input_error(has_base_model, llama_directory):
    (llama_directory / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    if not has_base_model:
        (llama_directory / "config.json").unlink()
    with pytest.raises(octavo.InputError, match=r"LoRA .*adapter_config\.json"):
        octavo.load(llama_directory)


def test_generation_settings_fall_back_to_model_config(llama_directory):
    (llama_directory / "generation_config.json").unlink()
    update_json(llama_directory / "config.json", eos_token_id=[3, 4], do_sample=True, temperature=0.5)
    checkpoint = octavo.load(llama_directory).checkpoint
    assert checkpoint.stop_ids == [3, 4]
    assert checkpoint.generation_config["temperature"] == 0.5


def test_invalid_eos_token_id_raises_input_error(llama_directory):
    (llama_directory / "generation_config.json").write_text(json.dumps({"eos_token_id": "</s>"}))
    with pytest.raises(octavo.InputError, match="eos_token_id"):
        octavo.load(llama_directory)


def test_custom_code_is_not_run(llama_directory, tmp_path):
    marker = tmp_path / "marker"
    (llama_directory / "custom.py").write_text(f"open({str(marker)!r}, 'w')")
    update_json(llama_directory / "config.json", auto_map={"AutoConfig": "custom.C", "AutoModel": "custom.M"})
    update_json(llama_directory / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.T", "custom.T"]})
    assert octavo.generate(llama_directory, "The", max_new_tokens=1)["outputs"][0]["tokens"]
    assert not marker.exists()
