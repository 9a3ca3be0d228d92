"""The files in which sentence-transformers stores an embedding model's pooling, normalization and length limit."""

from pathlib import Path, PurePosixPath
from typing import Any, TypedDict

from octavo.errors import InputError, require_integers
from octavo.language.hub import ModelFiles
from octavo.language.layers import require_supported
from octavo.language.pooling import POOLING_FUNCTIONS
from octavo.utils.output_file import write_json
from octavo.utils.text_io import read_json

CONFIG_KEY = "sentence_embedding"  # holds the `EmbeddingSettings` in a parsed config
MODULES_FILE = "modules.json"
TRANSFORMER_FILE = "sentence_bert_config.json"
MODEL_FILE = "config_sentence_transformers.json"
MODULE_PATHS = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}  # in execution order
# In the order of concatenation.
POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


class EmbeddingSettings(TypedDict):
    pooling_modes: list[str]
    normalize: bool
    max_seq_length: int | None
    do_lower_case: bool
    prompt: str  # precedes every text


def read_embedding_settings(files: ModelFiles) -> EmbeddingSettings | None:
    """Read the settings of an embedding model, or return None for any other model."""
    module_paths = _read_module_paths(files)
    if "Pooling" not in module_paths:
        return None
    pooling_file = str(PurePosixPath(module_paths["Pooling"], "config.json"))
    files.fetch([pooling_file, TRANSFORMER_FILE, MODEL_FILE])
    pooling_config = files.read_json_object(pooling_file)
    transformer_config = files.read_optional_json_object(TRANSFORMER_FILE)
    model_config = files.read_optional_json_object(MODEL_FILE)

    require_integers(1, max_seq_length=transformer_config.get("max_seq_length"))
    require_supported("truncate_dim", model_config.get("truncate_dim"), [None])
    prompts = model_config.get("prompts") or {}
    prompt = prompts.get(model_config.get("default_prompt_name")) or ""
    if prompt:
        require_supported("include_prompt", pooling_config.get("include_prompt", True), [True])
    return EmbeddingSettings(
        pooling_modes=_parse_pooling_modes(pooling_config, f"{pooling_file} of {files.name}"),
        normalize="Normalize" in module_paths,
        max_seq_length=transformer_config.get("max_seq_length"),
        do_lower_case=bool(transformer_config.get("do_lower_case")),
        prompt=prompt,
    )


def write_embedding_settings(settings: EmbeddingSettings, hidden_size: int, directory: Path) -> None:
    """Write the files from which `read_embedding_settings` and sentence-transformers restore `settings`."""
    names = [name for name in MODULE_PATHS if name != "Normalize" or settings["normalize"]]
    modules = [
        {"idx": index, "name": str(index), "path": MODULE_PATHS[name], "type": f"sentence_transformers.models.{name}"}
        for index, name in enumerate(names)
    ]
    write_json(directory / MODULES_FILE, modules)

    modes = settings["pooling_modes"]
    pooling_config: dict[str, Any] = {flag: mode in modes for mode, flag in POOLING_FLAGS.items()}
    if modes != [mode for mode in POOLING_FLAGS if mode in modes]:  # the flags cannot express another order
        pooling_config = {"pooling_mode": modes}
    pooling_directory = directory / MODULE_PATHS["Pooling"]
    pooling_directory.mkdir(exist_ok=True)
    write_json(pooling_directory / "config.json", {"word_embedding_dimension": hidden_size, **pooling_config})

    transformer_config = {"max_seq_length": settings["max_seq_length"], "do_lower_case": settings["do_lower_case"]}
    write_json(directory / TRANSFORMER_FILE, transformer_config)
    if settings["prompt"]:
        model_config = {"prompts": {"default": settings["prompt"]}, "default_prompt_name": "default"}
        write_json(directory / MODEL_FILE, model_config)


def _read_module_paths(files: ModelFiles) -> dict[str, str]:
    """Map the class name of each module to its subdirectory, and reject modules that are not implemented."""
    path = files.directory / MODULES_FILE
    modules = read_json(path) if path.exists() else []
    description = f"{MODULES_FILE} of {files.name}"
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        raise InputError(f"{description} must contain a list of JSON objects")
    supported_names = list(MODULE_PATHS)
    module_paths = {}
    for index, module in enumerate(modules):
        module_type = str(module.get("type"))
        name = module_type.rpartition(".")[2]
        is_expected = index < len(supported_names) and name == supported_names[index]
        if not is_expected or not module_type.startswith("sentence_transformers."):
            raise InputError(
                f"{description} has the module {module_type!r} at index {index}, which is not implemented; "
                f"supported, in this order: {', '.join(supported_names)}"
            )
        module_paths[name] = str(module.get("path", ""))
    return module_paths


def _parse_pooling_modes(config: dict[str, Any], description: str) -> list[str]:
    """Read `pooling_mode`, a name or a list of names, or else the flag of each mode."""
    modes = config.get("pooling_mode")
    if modes is None:
        flags = {POOLING_FLAGS["mean"]: True} | config  # the default of sentence-transformers
        modes = [mode for mode, flag in POOLING_FLAGS.items() if flags.get(flag)]
    elif not isinstance(modes, list):
        modes = [modes]
    if not modes:
        raise InputError(f"{description} enables no pooling mode")
    for mode in modes:
        require_supported("pooling_mode", mode, list(POOLING_FUNCTIONS))
    return modes
