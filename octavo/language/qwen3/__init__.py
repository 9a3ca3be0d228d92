"""Qwen3's dense models."""

from pathlib import Path

from transformers import Qwen3Config

from octavo.language.qwen3.model import Qwen3
from octavo.language.registry import Architecture

ARCHITECTURE = Architecture(
    model_class=Qwen3,
    config_class=Qwen3Config,
    checkpoint_class="Qwen3ForCausalLM",
    default_benchmark="llama3.1-8b",
    directory=Path(__file__).parent,
    shares_recipes_with="llama",
)
