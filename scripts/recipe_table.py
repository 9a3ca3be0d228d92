"""Prints the rows of the recipe table in docs/accuracy.md. OCTAVO_DATA must name the public data directory.

Usage: python -m scripts.recipe_table OUTPUT_DIRECTORY [RECIPE...]. Each artifact is kept in OUTPUT_DIRECTORY/RECIPE,
and one that is already there is measured without calibrating again.
"""

import argparse
import sys
import time
from pathlib import Path

import octavo
from octavo.language.registry import get_architecture
from octavo.mlperf.tasks import TASKS
from octavo.quant.artifact.artifact import MANIFEST
from octavo.workflow.common.inspection import create_sensitivity_analyzer, summarize_artifact
from tests.support import real

DECODER_RECIPES = get_architecture("gptj").list_recipes() | get_architecture("llama").list_recipes()
BERT_RECIPES = {"bert-default": "default", "bert-static": "static"}
NUM_PERPLEXITY_WINDOWS = 12
NUM_BERT_CALIBRATION_SAMPLES = 32
BERT_EVALUATION_FEATURES = slice(1, None, 225)  # evenly spaced over the SQuAD dev set


def calibrate_and_load(float_model, output_directory, **options):
    if not (output_directory / MANIFEST).exists():
        start_cpu_seconds = time.process_time()
        result = octavo.calibrate(float_model, output_directory, **options)
        cpu_seconds = time.process_time() - start_cpu_seconds
        print(f"{output_directory.name}: {result['seconds']:.0f} s, {cpu_seconds:.0f} CPU seconds", file=sys.stderr)
    return octavo.load(output_directory, compile=False)


def format_size_cells(model):
    summary = summarize_artifact(model.artifact)
    return f"{summary['bits']:.2f} | {summary['bytes'] / 1e6:.0f}"


def measure_decoder_recipe(name, output_directory):
    model = calibrate_and_load(
        real.SMOLLM2, output_directory, calibration=real.load_standard_calibration(), recipe=DECODER_RECIPES[name]
    )
    result = octavo.perplexity(model, real.WIKITEXT, against=real.SMOLLM2, windows=NUM_PERPLEXITY_WINDOWS)
    metric_cells = f"{result['kl']:.5f} | {result['perplexity']:.2f} | {result['perplexity_ratio'] - 1:+.1%}"
    return f"| `{name}` | {format_size_cells(model)} | {metric_cells} |"


def measure_bert_recipe(name, output_directory):
    model = calibrate_and_load(
        real.BERT,
        output_directory,
        calibration=real.SQUAD,
        calibration_ids=real.SQUAD.with_name("bert_calibration_features.txt"),
        calibration_samples=NUM_BERT_CALIBRATION_SAMPLES,
        recipe=BERT_RECIPES[name],
    )
    samples = TASKS["bert"].load(real.SQUAD, model.checkpoint.tokenizer).samples[BERT_EVALUATION_FEATURES]
    analyzer = create_sensitivity_analyzer(model, model.load_float_checkpoint())
    kl = analyzer.compute_kl(samples, analyzer.quantized_names)
    return f"| `{BERT_RECIPES[name]}` | {format_size_cells(model)} | {kl:.4f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("recipes", nargs="*", default=[*DECODER_RECIPES, *BERT_RECIPES])
    arguments = parser.parse_args()
    for name in arguments.recipes:
        measure_recipe = measure_bert_recipe if name in BERT_RECIPES else measure_decoder_recipe
        print(measure_recipe(name, arguments.output_directory / name), flush=True)


if __name__ == "__main__":
    main()
