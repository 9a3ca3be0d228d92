"""Print the WikiText-2 KL of quantized SmolLM2 models in Octavo and in transformers, as Markdown table rows.

Usage: python -m scripts.compare_compressed [--windows 12] DIRECTORY...

Each directory is an artifact or a compressed-tensors checkpoint. OCTAVO_DATA must name the public data.
"""

import argparse
import functools
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import octavo
from octavo.quant.artifact.artifact import is_artifact
from tests.support import real
from tests.support.exports import load_in_transformers
from tests.support.oracles import compute_kl, compute_logits, compute_reference_logits

WINDOW_TOKENS = 512
NUM_WINDOWS = 12
CORPUS_CHARACTERS = 200_000  # more than the windows need
BFLOAT16_FORMATS = ("mxfp8", "mxfp4", "nvfp4")  # compressed-tensors dequantizes these to bfloat16


def load_checkpoint(directory: Path) -> torch.nn.Module:
    config_text = (directory / "config.json").read_text()
    needs_bfloat16 = any(name in config_text for name in BFLOAT16_FORMATS)
    return load_in_transformers(AutoModelForCausalLM, directory, torch.bfloat16 if needs_bfloat16 else torch.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--windows", type=int, default=NUM_WINDOWS)
    options = parser.parse_args()

    tokens = AutoTokenizer.from_pretrained(real.SMOLLM2)(real.WIKITEXT.read_text()[:CORPUS_CHARACTERS]).input_ids
    windows = [tokens[index * WINDOW_TOKENS : (index + 1) * WINDOW_TOKENS] for index in range(options.windows)]
    float_model = AutoModelForCausalLM.from_pretrained(real.SMOLLM2, dtype=torch.float32)
    float_logits = [compute_reference_logits(float_model, [window]) for window in windows]

    def compute_mean_kl(compute_window_logits: Callable[[list[list[int]]], torch.Tensor]) -> float:
        return statistics.mean(
            compute_kl(reference_logits, compute_window_logits([window]), causal=True)
            for window, reference_logits in zip(windows, float_logits)
        )

    for directory in options.directories:
        model = octavo.load(directory, compile=False)
        octavo_kl = compute_mean_kl(functools.partial(compute_logits, model))
        with tempfile.TemporaryDirectory() as temporary_directory:
            checkpoint = directory
            if is_artifact(directory):
                checkpoint = Path(temporary_directory)
                octavo.export(model, checkpoint, format="compressed-tensors")
            transformers_kl = compute_mean_kl(functools.partial(compute_reference_logits, load_checkpoint(checkpoint)))
        print(f"| `{directory.name}` | {octavo_kl:.5f} | {transformers_kl:.5f} |", flush=True)


if __name__ == "__main__":
    main()
