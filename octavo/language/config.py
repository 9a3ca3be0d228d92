"""Reading and validation of `config.json` and `generation_config.json`."""

import copy
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from transformers import GenerationConfig, PreTrainedConfig
from transformers.configuration_utils import get_configuration_file

from octavo.errors import InputError
from octavo.language.hub import ModelFiles
from octavo.language.layers import require_supported
from octavo.language.registry import Architecture

logger = logging.getLogger(__name__)

GENERATION_CONFIG_FILE = "generation_config.json"
MLPERF_BERT_CONFIG_FILE = "bert_config.json"
MAX_LAYERS = 1024

# In order of precedence. Early compressed-tensors releases wrote the second key.
QUANTIZATION_KEYS = ("quantization_config", "compression_config")
# Keys that describe the source's files. They would be wrong in a saved copy of the config.
STORAGE_KEYS = (*QUANTIZATION_KEYS, "auto_map", "configuration_files", "transformers_weights")

# Keys that change a model's results and that no supported architecture implements, each with its neutral value.
NEUTRAL_VALUES: dict[str, object] = {
    # transformers applies these to every architecture.
    "attention_chunk_size": None,
    "is_encoder_decoder": False,
    "kv_sharing_modes": None,
    "num_kv_shared_layers": 0,
    "per_layer_config": {},
    "pruned_heads": {},
    # These remain in the config of a related architecture whose `model_type` was edited.
    "attention_multiplier": None,
    "attn_logit_softcapping": None,
    "clip_qkv": None,
    "embedding_multiplier": 1,
    "final_logit_softcapping": None,
    "logit_scale": 1,
    "logits_scaling": 1,
    "no_rope_layers": None,
    "query_pre_attn_scalar": None,
    "residual_multiplier": 1,
    "rope_interleaved": False,
    "scale_attn_weights": True,
    "scale_depth": None,
    "scale_emb": 1,
}


class QuantizationConfig(NamedTuple):
    key: str  # the one of QUANTIZATION_KEYS that holds it
    value: Any


def read_config(files: ModelFiles) -> dict[str, Any]:
    """Read the model's config file, and reject a directory that holds a PEFT adapter."""
    adapter_files = sorted(path.name for path in files.directory.glob("adapter_*") if path.is_file())
    if adapter_files:
        raise InputError(
            f"{files.name} contains a LoRA or other PEFT adapter ({', '.join(adapter_files)}), which Octavo does not "
            "apply; merge it with `merge_and_unload()` and save the result, or remove it to use the base model"
        )
    file_name = "config.json"
    if not (files.directory / file_name).exists() and (files.directory / MLPERF_BERT_CONFIG_FILE).exists():
        file_name = MLPERF_BERT_CONFIG_FILE
    config = files.read_json_object(file_name)
    if config.get("configuration_files"):
        config = files.read_json_object(Path(get_configuration_file(config["configuration_files"])).name)
    if "type_vocab_size" in config:  # the original BERT configs have no `model_type`
        config.setdefault("model_type", "bert")
    return config


def read_generation_config(files: ModelFiles, config: Mapping[str, Any]) -> dict[str, Any]:
    """Read `generation_config.json` or, as transformers does without it, the generation keys of `config`."""
    if (files.directory / GENERATION_CONFIG_FILE).exists():
        return files.read_json_object(GENERATION_CONFIG_FILE)
    generation_keys = GenerationConfig().to_dict().keys() - {"transformers_version"}
    return {key: value for key, value in config.items() if key in generation_keys and value is not None}


def parse_config(config: Mapping[str, Any], architecture: Architecture, model_name: str) -> PreTrainedConfig:
    """Build the transformers config, and reject each key that changes results and is not implemented."""
    for key, neutral_value in NEUTRAL_VALUES.items():
        if config.get(key) is not None:
            require_supported(key, config[key], [neutral_value])
    if config.get("is_causal") is not None:
        require_supported("is_causal", config["is_causal"], [architecture.model_class.is_causal])
    if config.get("auto_map"):
        logger.warning(
            "%s names custom code in auto_map, which is never run; it is loaded as a standard %s",
            model_name,
            architecture.checkpoint_class,
        )
    fields = {key: value for key, value in config.items() if key not in STORAGE_KEYS}
    try:
        parsed = architecture.config_class.from_dict(copy.deepcopy(fields))  # `from_dict` edits nested dictionaries
    except Exception as error:  # transformers' validators share no base class
        raise InputError(f"the config of {model_name} is invalid: {error}") from error
    if not 1 <= parsed.num_hidden_layers <= MAX_LAYERS:
        raise InputError(
            f"num_hidden_layers of {model_name} must be between 1 and {MAX_LAYERS}, got {parsed.num_hidden_layers}"
        )
    if not architecture.model_class.has_sliding_window:
        _require_full_attention(config, architecture.model_class.get_max_model_len(parsed))
    return parsed


def find_quantization_config(config: Mapping[str, Any]) -> QuantizationConfig | None:
    for key in QUANTIZATION_KEYS:
        if config.get(key):
            return QuantizationConfig(key, config[key])
    return None


def parse_stop_ids(eos_token_id: Any, model_name: str) -> list[int]:
    if eos_token_id is None:
        return []
    stop_ids = list(eos_token_id) if isinstance(eos_token_id, list | tuple) else [eos_token_id]
    if not all(isinstance(token, int) for token in stop_ids):
        raise InputError(f"eos_token_id of {model_name} must be an integer or a list of them, got {eos_token_id!r}")
    return stop_ids


def _require_full_attention(config: Mapping[str, Any], max_model_len: int) -> None:
    """Reject a sliding window, unless it is disabled or covers the whole context."""
    window = config.get("sliding_window")
    layer_types = config.get("layer_types")
    if isinstance(window, int) and window >= max_model_len:
        for layer_type in layer_types or ():
            require_supported("layer_types", layer_type, ["full_attention", "sliding_attention"])
    elif layer_types:
        for layer_type in layer_types:
            require_supported(f"layer_types (with sliding_window={window})", layer_type, ["full_attention"])
    elif config.get("use_sliding_window", True):
        require_supported("sliding_window", window, [None])
