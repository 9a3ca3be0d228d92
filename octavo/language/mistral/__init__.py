"""Mistral."""

from pathlib import Path

from transformers import MistralConfig

from octavo.language.mistral.model import Mistral
from octavo.language.registry import Architecture

ARCHITECTURE = Architecture(
    model_class=Mistral,
    config_class=MistralConfig,
    checkpoint_class="MistralForCausalLM",
    default_benchmark="llama3.1-8b",
    directory=Path(__file__).parent,
    shares_recipes_with="llama",
)
