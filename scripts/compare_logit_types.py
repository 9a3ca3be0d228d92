"""Tests whether bfloat16 logits cost `recover` any accuracy, with a paired t-test over seeds. Requires a GPU.

The model is a small Llama that this script trains on the Python standard library's source and quantizes to NVFP4.

Usage: python -m scripts.compare_logit_types NUM_SEEDS
"""

import argparse
import json
import statistics
import sysconfig
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
import transformers
from scipy.stats import ttest_rel
from tokenizers import ByteLevelBPETokenizer

import octavo
from tests import tiny

VOCAB_SIZE = 16384
WINDOW_SIZE = 256
HELD_OUT_FILE_STRIDE = 20
NUM_HELD_OUT_WINDOWS = 100
TRAINING_STEPS = 1000
TRAINING_BATCH_SIZE = 32
MAX_LEARNING_RATE = 3e-3
RECOVERY_STEPS = 250
NUM_WORKERS = 8
LOGITS_DTYPES = ("float32", "bfloat16")


def write_corpora(directory: Path) -> None:
    source_files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    held_out_files = source_files[::HELD_OUT_FILE_STRIDE]
    training_files = [path for path in source_files if path not in held_out_files]
    (directory / "train.txt").write_text("".join(path.read_text() for path in training_files))
    (directory / "held-out.txt").write_text("".join(path.read_text() for path in held_out_files))


def train_float_model(text: str, output_directory: Path) -> None:
    """Train a tokenizer and a 4-block Llama on `text`, and save them as a checkpoint."""
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(text.splitlines(keepends=True), VOCAB_SIZE, show_progress=False)
    windows = torch.tensor(tokenizer.encode(text).ids).cuda().unfold(0, WINDOW_SIZE, 1)
    model = tiny.build_model(
        "llama",
        vocab_size=VOCAB_SIZE,
        hidden_size=256,
        intermediate_size=768,
        num_hidden_layers=4,
        initializer_range=0.02,
    ).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, MAX_LEARNING_RATE, total_steps=TRAINING_STEPS)
    for _ in range(TRAINING_STEPS):
        batch = windows[torch.randint(len(windows), (TRAINING_BATCH_SIZE,), device="cuda")]
        with torch.autocast("cuda", torch.bfloat16):
            model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    model.save_pretrained(output_directory)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer).save_pretrained(output_directory)


def measure_held_out_kl(directory: Path, artifact: Path) -> float:
    result = octavo.perplexity(
        artifact,
        directory / "held-out.txt",
        against=directory / "float",
        window=WINDOW_SIZE,
        windows=NUM_HELD_OUT_WINDOWS,
    )
    return result["kl"]


def measure_recovered_kl(directory: Path, seed: int, logits_dtype: str) -> float:
    """Run `recover` without refitting, so that only the gradient steps change the KL divergence."""
    output_directory = directory / f"{logits_dtype}-{seed}"
    octavo.recover(
        directory / "nvfp4",
        output_directory,
        data=directory / "train.txt",
        refit=0,
        steps=RECOVERY_STEPS,
        every=RECOVERY_STEPS,
        seed=seed,
        logits_dtype=logits_dtype,
    )
    return measure_held_out_kl(directory, output_directory)


def compare_logits_dtypes(directory: Path, num_seeds: int) -> dict[str, object]:
    write_corpora(directory)
    train_float_model((directory / "train.txt").read_text(), directory / "float")
    octavo.calibrate(directory / "float", directory / "nvfp4", calibration=directory / "train.txt", recipe="nvfp4")
    report: dict[str, object] = {"before": measure_held_out_kl(directory, directory / "nvfp4")}

    with ProcessPoolExecutor(NUM_WORKERS, get_context("spawn")) as pool:
        futures = {
            dtype: [pool.submit(measure_recovered_kl, directory, seed, dtype) for seed in range(num_seeds)]
            for dtype in LOGITS_DTYPES
        }
    kl_by_dtype = {dtype: [future.result() for future in futures[dtype]] for dtype in LOGITS_DTYPES}
    for dtype, kl_values in kl_by_dtype.items():
        report[dtype] = kl_values
        report[f"mean_{dtype}"] = statistics.fmean(kl_values)
    t_test = ttest_rel(kl_by_dtype["bfloat16"], kl_by_dtype["float32"])
    report["p"] = t_test.pvalue
    report["interval"] = list(t_test.confidence_interval())
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("num_seeds", type=int)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        print(json.dumps(compare_logits_dtypes(Path(directory), arguments.num_seeds)))


if __name__ == "__main__":
    main()
