"""GPT-J."""

from pathlib import Path

from transformers import GPTJConfig

from octavo.language.gptj.model import GPTJ
from octavo.language.registry import Architecture

ARCHITECTURE = Architecture(
    model_class=GPTJ,
    config_class=GPTJConfig,
    checkpoint_class="GPTJForCausalLM",
    default_benchmark="gptj",
    directory=Path(__file__).parent,
)
