"""Qwen2 and Qwen2.5."""

from pathlib import Path

from transformers import Qwen2Config

from octavo.language.qwen2.model import Qwen2
from octavo.language.registry import Architecture

ARCHITECTURE = Architecture(
    model_class=Qwen2,
    config_class=Qwen2Config,
    checkpoint_class="Qwen2ForCausalLM",
    default_benchmark="llama3.1-8b",
    directory=Path(__file__).parent,
    shares_recipes_with="llama",
)
