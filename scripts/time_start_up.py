"""Measure the seconds from process start until `octavo generate` exits with one token from a random 8B artifact.

Usage: python -m scripts.time_start_up
"""

import json
import os
import subprocess
import sys
import tempfile
import time

import torch

import octavo
from octavo.perf.model_configs import LLAMA_3_1_8B
from octavo.perf.random_model import create_transformers_model
from tests import tiny


def write_random_artifact(artifact_directory):
    model = create_transformers_model(LLAMA_3_1_8B, torch.device("cuda"))
    octavo.calibrate(model, artifact_directory, calibration="sample", tokenizer=tiny.build_tokenizer(True))


def measure_generate_seconds(artifact_directory, kernel_cache_directory):
    command = [sys.executable, "-m", "octavo", "generate", artifact_directory, "The town", "--max-new-tokens", "1"]
    environment = os.environ | {"TRITON_CACHE_DIR": kernel_cache_directory}
    start_time = time.perf_counter()
    subprocess.run(command, env=environment, check=True, stdout=sys.stderr)
    return time.perf_counter() - start_time


def main():
    with tempfile.TemporaryDirectory() as artifact_directory, tempfile.TemporaryDirectory() as kernel_cache_directory:
        write_random_artifact(artifact_directory)
        torch.cuda.empty_cache()
        cold_seconds = measure_generate_seconds(artifact_directory, kernel_cache_directory)
        warm_seconds = measure_generate_seconds(artifact_directory, kernel_cache_directory)
    print(json.dumps({"cold": cold_seconds, "warm": warm_seconds}))


if __name__ == "__main__":
    main()
