"""Llama 2 and 3."""

from pathlib import Path

from transformers import LlamaConfig

from octavo.language.llama.model import Llama
from octavo.language.registry import Architecture

ARCHITECTURE = Architecture(
    model_class=Llama,
    config_class=LlamaConfig,
    checkpoint_class="LlamaForCausalLM",
    default_benchmark="llama3.1-8b",
    directory=Path(__file__).parent,
)
