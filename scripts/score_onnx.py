"""Print the SQuAD scores of a question-answering artifact, or of its ONNX export in ONNX Runtime.

Usage: python -m scripts.score_onnx MODEL LOGITS_DIRECTORY [--questions 500]

The questions are spread evenly over the dev set. OCTAVO_DATA must name the public data. Each feature's logits are
stored in LOGITS_DIRECTORY, which is for one MODEL only. An interrupted run resumes, and concurrent runs share the work.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from tqdm import tqdm

import octavo
from octavo.language.tokenizer import load_tokenizer
from octavo.mlperf.tasks.squad import SquadTask
from octavo.ops.step import Batch, Sample, pack_samples, to_device
from octavo.quant.export.onnx.verification import pad_inputs
from octavo.quant.export.onnx.writer import MODEL_FILE
from tests.support import real

CPU = torch.device("cpu")

LogitsFunction = Callable[[Sample], np.ndarray]  # returns float32 [num_tokens, 2]


def load_onnx_model(path: Path) -> LogitsFunction:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # concurrent runs supply the parallelism; every other option has its default
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def compute_logits(sample: Sample) -> np.ndarray:
        inputs = {name: tensor.numpy() for name, tensor in pad_inputs([sample]).items()}
        return np.stack(session.run(["start_logits", "end_logits"], inputs), axis=-1)[0]

    return compute_logits


def load_artifact(directory: Path) -> LogitsFunction:
    graph = octavo.load(directory, device=CPU, compile=False).graph

    @torch.inference_mode()
    def compute_logits(sample: Sample) -> np.ndarray:
        return graph(Batch(**to_device(pack_samples([sample], causal=False, device=CPU), CPU))).numpy()

    return compute_logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("logits_directory", type=Path)
    parser.add_argument("--questions", type=int, default=500)
    options = parser.parse_args()
    torch.set_num_threads(1)

    tokenizer = load_tokenizer(str(options.model))
    rows = SquadTask.load(real.SQUAD, tokenizer).rows
    task = SquadTask(rows[:: len(rows) // options.questions][: options.questions], tokenizer)
    onnx_path = options.model / MODEL_FILE
    compute_logits = load_onnx_model(onnx_path) if onnx_path.exists() else load_artifact(options.model)
    options.logits_directory.mkdir(parents=True, exist_ok=True)
    paths = [options.logits_directory / f"{options.questions}-{index}.bin" for index in range(len(task.samples))]
    for path, sample in zip(tqdm(paths), task.samples):
        if not path.exists():
            path.touch()  # claims the feature
            path.write_bytes(compute_logits(sample).tobytes())
    # An empty file belongs to a run that was interrupted or is still computing it.
    responses = [path.read_bytes() or compute_logits(sample).tobytes() for path, sample in zip(paths, task.samples)]
    print(json.dumps({"questions": len(task.rows), **task.score(responses).metrics}))


if __name__ == "__main__":
    main()
