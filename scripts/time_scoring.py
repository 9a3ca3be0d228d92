"""Time `octavo --help`, the preprocessing of SQuAD's dev set, and the scoring of full datasets of synthetic responses.

Usage: OCTAVO_DATA=... python -m scripts.time_scoring
"""

import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from octavo.language.tokenizer import load_tokenizer
from octavo.mlperf import benchmarks
from octavo.mlperf.loadgen.logs import write_accuracy_log
from octavo.mlperf.tasks import TASKS
from octavo.ops.step import Sample
from tests.support import real

HELP_REPEATS = 5
SUMMARY_CHARACTERS = 600
SUMMARY_TOKENS = 128


def time_command(*arguments: str | Path) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "octavo", *arguments], check=True, capture_output=True)
    return time.perf_counter() - start


def time_score(directory: Path, responses: list[bytes], *, benchmark: str, tokenizer: str, data: Path) -> float:
    log_path = directory / f"{benchmark}.json"
    write_accuracy_log(log_path, responses)
    options = ["--benchmark", benchmark, "--tokenizer", tokenizer, "--data", str(data), "--out", f"{log_path}.txt"]
    return time_command("score", log_path, *options)


def time_squad_scoring(directory: Path, samples: list[Sample]) -> float:
    """Score random logits."""
    generator = np.random.default_rng(0)
    responses = [generator.standard_normal((len(sample.tokens), 2), np.float32).tobytes() for sample in samples]
    return time_score(directory, responses, benchmark="bert", tokenizer=real.BERT, data=real.SQUAD)


def time_rouge_scoring(directory: Path) -> float:
    """Score each article's first tokens as its summary, with the articles repeated to the benchmark's size."""
    articles = json.loads(real.ARTICLES.read_text(encoding="utf-8"))
    rows = list(itertools.islice(itertools.cycle(articles), benchmarks.GPTJ.sample_count))
    data_path = directory / "articles.json"
    data_path.write_text(json.dumps(rows))
    summaries = load_tokenizer(real.SMOLLM2)([row["input"][:SUMMARY_CHARACTERS] for row in rows]).input_ids
    responses = [np.array(tokens[:SUMMARY_TOKENS], np.int64).tobytes() for tokens in summaries]
    return time_score(directory, responses, benchmark="gptj", tokenizer=real.SMOLLM2, data=data_path)


def main() -> None:
    seconds = {"help": statistics.median(time_command("--help") for _ in range(HELP_REPEATS))}
    start = time.perf_counter()
    samples = TASKS["bert"].load(real.SQUAD, load_tokenizer(real.BERT)).samples
    seconds["preparing SQuAD"] = time.perf_counter() - start
    with tempfile.TemporaryDirectory() as directory:
        seconds["scoring SQuAD"] = time_squad_scoring(Path(directory), samples)
        seconds["ROUGE"] = time_rouge_scoring(Path(directory))
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
