"""Times a recipe on a GPU with a few random-weight Llama-3.1-8B blocks, and extrapolates to the full depth.

Usage: python -m scripts.time_calibration RECIPE NUM_BLOCKS
"""

import argparse
import json
import time

import torch
import transformers

import octavo
from octavo.ops.step import Sample
from octavo.perf.workloads import WORKLOADS
from octavo.runtime.quantize import load_recipe, quantize_in_memory

NUM_SAMPLES = 512
SEQUENCE_LENGTH = 2048


def create_float_model(config, num_blocks):
    """Return a random bfloat16 model whose weights are in host memory, as a checkpoint's are."""
    config = transformers.AutoConfig.for_model(**config | {"num_hidden_layers": num_blocks})
    with torch.device("cuda"):  # initialization is much faster there
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return octavo.load(model.cpu())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("num_blocks", type=int)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    config = WORKLOADS["llama-8b"].config
    model = create_float_model(config, arguments.num_blocks)
    recipe = load_recipe(model.checkpoint.architecture, arguments.recipe)
    token_ids = torch.randint(config["vocab_size"], (NUM_SAMPLES, SEQUENCE_LENGTH))
    samples = [Sample(tokens) for tokens in token_ids.tolist()]

    start_time = time.perf_counter()
    quantize_in_memory(model, recipe, samples)
    seconds = time.perf_counter() - start_time

    result = {
        "seconds": seconds,
        "scaled_seconds": seconds * config["num_hidden_layers"] / arguments.num_blocks,
        "peak_gb": torch.cuda.max_memory_allocated() / 1e9,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
