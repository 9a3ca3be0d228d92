"""Times each command on the CPU at a typical size and at ten times that, and prints the rows of a table.

The model has SmolLM2's width, random weights and two layers, so that GEMMs do not hide Octavo's own overhead.

Usage: python -m scripts.time_commands [COMMAND...]
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import octavo
from octavo.data import SAMPLE_DIRECTORY
from octavo.mlperf.loadgen.logs import write_accuracy_log
from tests import tiny

SMOLLM2_SIZES = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
DEFAULT_NUM_LAYERS = 2
SCALE_FACTOR = 10
ROWS_PER_WINDOW = 2
SUMMARY_CHARACTERS = 300
EXIT_FAILED_CHECK = 1  # a submission on so few samples is invalid


class Case(NamedTuple):
    unit: str  # what grows
    typical_size: int
    arguments: str


CASES = {
    "calibrate": Case("samples", 64, "{float} --out {out} --calibration {data} --calibration-samples {size}"),
    "generate": Case("prompts", 16, "{int8} {prompts}"),
    "perplexity": Case("windows", 12, "{int8} --against {float} --data {data} --windows {size}"),
    "loadgen": Case("samples", 12, "{int8} --out {out} --data {data}"),
    "submission": Case("samples", 12, "{int8} --out {out} --data {data} --scenario Offline --duration 1"),
    "run": Case("samples", 12, "{float} --out {out} --data {data} --duration 1"),
    "score": Case("summaries", 1337, "{log} --benchmark gptj --tokenizer {float} --data {data} --out {out}"),
    "inspect": Case("samples", 8, "{int8} --data {data} --samples {size} --out {out}"),
    "mix": Case("samples", 8, "{int8} --data {data} --samples {size} --megabytes 12 --out {out}"),
    "recover": Case("steps", 10, "{int8} --out {out} --data {data} --steps {size} --refit {size}"),
    "export": Case("layers", 3, "{int8} --out {out}"),
    "export --qlevel 3": Case("layers", 3, "{int8} --out {out}"),
    "dump": Case("layers", 3, "{int8} Once --out {out}"),
}


def prepare_models(directory: Path, num_layers: int) -> dict[str, Path]:
    paths = {"float": directory / f"float-{num_layers}", "int8": directory / f"int8-{num_layers}"}
    if not paths["int8"].exists():
        tiny.save_checkpoint(tiny.build_model("llama", num_hidden_layers=num_layers, **SMOLLM2_SIZES), paths["float"])
        octavo.calibrate(paths["float"], paths["int8"], calibration="sample", calibration_samples=4)
    return paths


def prepare_data(directory: Path, num_rows: int) -> dict[str, Path]:
    paths = {"data": directory / "data.jsonl", "log": directory / "log.json"}
    lines = (SAMPLE_DIRECTORY / "articles.jsonl").read_text().splitlines()
    rows = list(itertools.islice(itertools.cycle(lines), num_rows))
    paths["data"].write_text("\n".join(rows))
    summaries = [json.loads(row)["input"][:SUMMARY_CHARACTERS] for row in rows]
    responses = [np.array(tokens).tobytes() for tokens in tiny.build_tokenizer(True)(summaries).input_ids]
    write_accuracy_log(paths["log"], responses)
    return paths


def measure_command(root: Path, command: str, size: int) -> tuple[float, float]:
    """Return the command's wall time in seconds, and its peak resident memory in GB."""
    case = CASES[command]
    directory = Path(tempfile.mkdtemp(dir=root))
    models = prepare_models(root, size if case.unit == "layers" else DEFAULT_NUM_LAYERS)
    data = prepare_data(directory, size * ROWS_PER_WINDOW if case.unit in ("windows", "steps") else size)
    arguments = case.arguments.format(**models, **data, out=directory / "out", size=size, prompts="Once " * size)
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "octavo", *command.split(), *arguments.split()], stdout=subprocess.DEVNULL
    )
    _, wait_status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(wait_status) not in (0, EXIT_FAILED_CHECK):
        raise RuntimeError(f"octavo {command} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        for command in sys.argv[1:] or CASES:
            case = CASES[command]
            small_seconds, small_gb = measure_command(Path(root), command, case.typical_size)
            large_seconds, large_gb = measure_command(Path(root), command, case.typical_size * SCALE_FACTOR)
            cells = " | ".join(f"{value:.1f}" for value in (small_seconds, large_seconds, small_gb, large_gb))
            print(f"| `{command}` | {case.typical_size:,} {case.unit} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
