"""Times generation with static and with per-token KV scales, on a random-weight model with the `default` recipe.

Usage: python -m scripts.time_kv_scales [--workload NAME] [--prompts N] [--repeats N]
"""

import argparse
import dataclasses
import json
import statistics
import time

import torch

from octavo.perf.random_model import create_random_checkpoint
from octavo.perf.workloads import WORKLOADS
from octavo.runtime.model import Model
from octavo.runtime.quantize import load_recipe, quantize_in_memory
from octavo.utils.device import resolve_dtype

SCALES = ("rotated", "token")


def create_engine(workload, scale, samples):
    device = torch.device(workload.device_type)
    checkpoint = create_random_checkpoint(workload.config, device)
    float_model = Model.from_checkpoint(checkpoint, device=device, dtype=resolve_dtype(None, device))
    recipe = load_recipe(checkpoint.architecture, "default")
    recipe = dataclasses.replace(recipe, attention=recipe.attention.override({"scale": scale}, "attention"))
    model = quantize_in_memory(float_model, recipe, samples[:1])
    engine = model.create_engine(samples, workload.decoding, workload.batching)
    engine.warm_up()
    return engine


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="smollm2-cpu")
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    workload = WORKLOADS[arguments.workload]
    samples = workload.create_samples(arguments.prompts)
    engines = {scale: create_engine(workload, scale, samples) for scale in SCALES}
    seconds = {scale: [] for scale in SCALES}
    for _ in range(arguments.repeats):
        for scale, engine in engines.items():  # alternating, so that a drifting clock rate affects both
            start_time = time.perf_counter()
            list(engine.stream(samples))
            seconds[scale].append(time.perf_counter() - start_time)
    relative_throughput = statistics.median(seconds["rotated"]) / statistics.median(seconds["token"])
    print(json.dumps({"seconds": seconds, "relative_throughput": relative_throughput}))


if __name__ == "__main__":
    main()
