"""Times lm-eval tasks on an artifact and on lm-eval's `hf` backend, and checks that float responses equal `hf`'s.

Usage: python -m scripts.time_lm_eval MODEL ARTIFACT DATA [--documents N] [--batch-sizes N...]

DATA is a JSON list of rows with an `input` text.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

from lm_eval.api.model import LM
from lm_eval.models.huggingface import HFLM

import octavo
from octavo.integrations.lm_eval import OctavoLM
from tests.support.lm_eval_tasks import TASK_NAMES, assert_same_responses, evaluate_tasks, write_tasks

DOCUMENT_WORDS = 200
CONTEXT_WORDS = 60
MAX_NEW_TOKENS = 32


def time_tasks(label: str, model: LM, task_directory: Path) -> dict[str, Any]:
    """Print the seconds and metrics of each task, and return lm-eval's report for each."""
    reports = {}
    for task_name in TASK_NAMES:
        start_time = time.perf_counter()
        reports[task_name] = evaluate_tasks(model, task_directory, [task_name])
        seconds = round(time.perf_counter() - start_time, 2)
        print(json.dumps({"backend": label, "seconds": seconds} | reports[task_name]["results"][task_name]), flush=True)
    return reports


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("artifact")
    parser.add_argument("data", type=Path)
    parser.add_argument("--documents", type=int, default=32)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8, 32])
    options = parser.parse_args()

    rows = json.loads(options.data.read_text())[: options.documents]
    texts = [" ".join(row["input"].split()[:DOCUMENT_WORDS]) for row in rows]
    quantized_model = octavo.load(options.artifact)
    quantized_model.generate("warm-up", max_new_tokens=2)
    with tempfile.TemporaryDirectory() as directory:
        task_directory = write_tasks(Path(directory), texts, context_words=CONTEXT_WORDS, max_new_tokens=MAX_NEW_TOKENS)
        float_reports = time_tasks("octavo float", OctavoLM(octavo.load(options.model)), task_directory)
        time_tasks("octavo quantized", OctavoLM(quantized_model), task_directory)
        for batch_size in options.batch_sizes:
            baseline = HFLM(options.model, device="cpu", dtype="float32", batch_size=batch_size)
            for task_name, report in time_tasks(f"hf, batch {batch_size}", baseline, task_directory).items():
                assert_same_responses(float_reports[task_name], report)
    print("every float response equals hf's")


if __name__ == "__main__":
    main()
