"""Measures llm-compressor's calibration time and KL divergence, with the data of Octavo's recipe table.

It needs its own environment (pip install llmcompressor), and does not import Octavo.

Usage: python scripts/compare_llm_compressor.py DATA_DIRECTORY [--rotation quip|spinquant] [--no-smoothing] [--out DIR]
       python scripts/compare_llm_compressor.py DATA_DIRECTORY --w4a16 gptq|awq [--out DIR]
"""

import argparse
import json
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform import QuIPModifier, SpinQuantModifier
from llmcompressor.modifiers.transform.awq import AWQModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQUENCE_LENGTH = 512
NUM_CALIBRATION_SAMPLES = 32
NUM_EVALUATION_WINDOWS = 12
MAX_EVALUATION_CHARACTERS = 200_000
HADAMARD_SIZE = 64
INT4_WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 64}


def create_w4a16_recipe(algorithm):
    """Return a recipe with the format of Octavo's `w4a16`."""
    config_groups = {"group_0": {"targets": ["Linear"], "weights": INT4_WEIGHTS}}
    if algorithm == "gptq":
        return [GPTQModifier(config_groups=config_groups, ignore=["lm_head"])]
    return [AWQModifier(), QuantizationModifier(config_groups=config_groups, ignore=["lm_head"])]


def create_w8a8_recipe(rotation, use_smoothing):
    recipe = []
    if use_smoothing:
        recipe.append(SmoothQuantModifier(smoothing_strength=0.8))
    if rotation == "quip":
        recipe.append(QuIPModifier(rotations=["v"], transform_type="hadamard", transform_block_size=HADAMARD_SIZE))
    elif rotation == "spinquant":
        recipe.append(SpinQuantModifier(rotations=["R1", "R2", "R4"], transform_block_size=HADAMARD_SIZE))
    recipe.append(GPTQModifier(targets="Linear", scheme="W8A8", ignore=["lm_head"]))
    return recipe


def load_calibration_dataset(data_directory, tokenizer):
    """Return the first articles that fill SEQUENCE_LENGTH tokens, truncated to that length."""
    rows = json.loads((data_directory / "cnn_dailymail/cnn_dailymail_calibration.json").read_text())
    articles = tokenizer([row["input"] for row in rows]).input_ids
    samples = [tokens[:SEQUENCE_LENGTH] for tokens in articles if len(tokens) >= SEQUENCE_LENGTH]
    return Dataset.from_dict({"input_ids": samples[:NUM_CALIBRATION_SAMPLES]})


@torch.no_grad()
def compute_mean_kl(reference, quantized, data_directory, tokenizer):
    """Return the mean KL divergence per token on the first windows of WikiText-2's test set."""
    text = (data_directory / "wikitext2/wiki.test.raw").read_text()[:MAX_EVALUATION_CHARACTERS]
    tokens = tokenizer(text).input_ids[: NUM_EVALUATION_WINDOWS * SEQUENCE_LENGTH]
    kl_sum = 0.0
    for window in torch.tensor(tokens).view(NUM_EVALUATION_WINDOWS, 1, SEQUENCE_LENGTH):
        reference_logprobs = reference(window).logits[0].log_softmax(1)
        quantized_logprobs = quantized(window).logits[0].log_softmax(1)
        kl_sum += F.kl_div(quantized_logprobs, reference_logprobs, reduction="batchmean", log_target=True).item()
    return kl_sum / NUM_EVALUATION_WINDOWS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rotation", choices=["quip", "spinquant"])
    parser.add_argument("--smoothing", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--w4a16", choices=["gptq", "awq"], help="quantize to INT4 weights instead of W8A8")
    parser.add_argument("--out", help="a directory for the quantized checkpoint")
    arguments = parser.parse_args()
    if arguments.w4a16 and arguments.rotation:
        parser.error("--rotation applies only to W8A8")
    if not torch.cuda.is_available():
        torch.Tensor.pin_memory = lambda tensor, *_: tensor  # AWQ pins its cache, which raises without a GPU

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    reference = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    dataset = load_calibration_dataset(arguments.data, tokenizer)
    if arguments.w4a16:
        recipe = create_w4a16_recipe(arguments.w4a16)
    else:
        recipe = create_w8a8_recipe(arguments.rotation, arguments.smoothing)

    start_cpu_seconds = time.process_time()
    start_time = time.perf_counter()
    oneshot(model, processor=tokenizer, dataset=dataset, recipe=recipe, num_calibration_samples=NUM_CALIBRATION_SAMPLES)
    seconds = time.perf_counter() - start_time
    cpu_seconds = time.process_time() - start_cpu_seconds

    kl = compute_mean_kl(reference, model, arguments.data, tokenizer)
    print(json.dumps({"seconds": seconds, "cpu_seconds": cpu_seconds, "kl": kl}))
    if arguments.out:
        model.save_pretrained(arguments.out)
        tokenizer.save_pretrained(arguments.out)


if __name__ == "__main__":
    main()
