"""Measure three real encoders: the float outputs against transformers, and each recipe's agreement with float.

Usage: OCTAVO_DATA=DIR python scripts/measure_encoders.py [--heads ner reranker embedding] [--recipes default ...]
"""

import argparse
import json
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from scipy.stats import spearmanr

import octavo

CHECKED_TEXT_COUNT = 8  # compared with transformers
SENTENCES_PER_TEXT = (1, 2, 3, 4)  # cycled over the articles
PASSAGES_PER_QUERY = 4
EMBEDDING_MAX_LENGTH = 256  # the max_seq_length of the embedding model


class Inputs(NamedTuple):
    texts: list[str]
    queries: list[str] | None = None


class Head(NamedTuple):
    model: str
    load_inputs: Callable[[Path, bool], Inputs]
    compare: Callable[[list[np.ndarray], list[np.ndarray]], str]


def load_news_texts(data_directory: Path, is_tuning: bool, count: int = 64) -> Inputs:
    """Return the first sentences of `count` CNN/DailyMail articles."""
    file_name = "cnn_dailymail_calibration.json" if is_tuning else "cnn_eval.json"
    articles = json.loads((data_directory / "cnn_dailymail" / file_name).read_text())[:count]
    texts = []
    for index, article in enumerate(articles):
        sentences = re.split(r"(?<=[a-z][.?!])\s+", article["input"])
        texts.append(" ".join(sentences[: SENTENCES_PER_TEXT[index % len(SENTENCES_PER_TEXT)]]))
    return Inputs(texts)


def load_query_pairs(data_directory: Path, is_tuning: bool) -> Inputs:
    """Pair one question of each SQuAD article with its own paragraph and the next three, which share its topic."""
    articles = json.loads((data_directory / "squad" / "dev-v1.1.json").read_text())["data"]
    start = PASSAGES_PER_QUERY if is_tuning else 0
    texts = []
    queries = []
    for article in articles:
        paragraphs = article["paragraphs"][start : start + PASSAGES_PER_QUERY]
        texts += [paragraph["context"] for paragraph in paragraphs]
        queries += [paragraphs[0]["qas"][0]["question"]] * len(paragraphs)
    return Inputs(texts, queries)


def compare_labels(expected: list[np.ndarray], actual: list[np.ndarray]) -> str:
    expected_labels = np.concatenate([logits[1:-1] for logits in expected]).argmax(1)
    actual_labels = np.concatenate([logits[1:-1] for logits in actual]).argmax(1)
    is_equal = expected_labels == actual_labels
    is_entity = (expected_labels != 0) | (actual_labels != 0)
    return (
        f"equal labels: {is_equal.mean():.2%} of {len(is_equal):,} tokens, "
        f"{is_equal[is_entity].mean():.2%} of {is_entity.sum():,} entity tokens"
    )


def compare_ranks(expected: list[np.ndarray], actual: list[np.ndarray]) -> str:
    expected_scores = np.reshape(expected, (-1, PASSAGES_PER_QUERY))
    actual_scores = np.reshape(actual, (-1, PASSAGES_PER_QUERY))
    correlation = spearmanr(expected_scores.flatten(), actual_scores.flatten()).statistic
    equal_count = (expected_scores.argmax(1) == actual_scores.argmax(1)).sum()
    return (
        f"rank correlation: {correlation:.4f} over {expected_scores.size} pairs, "
        f"same top passage for {equal_count} of {len(expected_scores)} queries"
    )


def compare_embeddings(expected: list[np.ndarray], actual: list[np.ndarray]) -> str:
    cosines = F.cosine_similarity(torch.tensor(np.array(expected)), torch.tensor(np.array(actual)))
    return f"cosine: mean {cosines.mean():.4f}, minimum {cosines.min():.4f} over {len(cosines)} texts"


HEADS = {
    "ner": Head("dslim/bert-base-NER", load_news_texts, compare_labels),
    "reranker": Head("cross-encoder/ms-marco-MiniLM-L6-v2", load_query_pairs, compare_ranks),
    "embedding": Head("sentence-transformers/all-MiniLM-L6-v2", load_news_texts, compare_embeddings),
}


def predict_outputs(model: octavo.Model, inputs: Inputs) -> list[np.ndarray]:
    predictions = octavo.predict(model, inputs.texts, question=inputs.queries)["outputs"]
    return [np.array(prediction.get("logits") or prediction["embedding"]) for prediction in predictions]


@torch.no_grad()
def compute_float_error(model: octavo.Model, inputs: Inputs, outputs: list[np.ndarray]) -> float:
    """Return the largest absolute difference from transformers on the first inputs."""
    name = model.checkpoint.name
    reference = getattr(transformers, model.checkpoint.architecture.checkpoint_class).from_pretrained(name)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    is_embedding = model.checkpoint.model.output_type == "embedding"
    max_length = EMBEDDING_MAX_LENGTH if is_embedding else None
    errors = []
    for index, text in enumerate(inputs.texts[:CHECKED_TEXT_COUNT]):
        segments = (inputs.queries[index], text) if inputs.queries else (text,)
        expected = reference(**tokenizer(*segments, truncation=True, max_length=max_length, return_tensors="pt"))[0][0]
        if is_embedding:
            expected = F.normalize(expected.mean(0), dim=0)
        errors.append(np.abs(expected.numpy() - outputs[index]).max())
    return max(errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", nargs="+", choices=list(HEADS), default=list(HEADS))
    parser.add_argument("--recipes", nargs="+", default=["default"], help="shipped recipes or YAML files")
    parser.add_argument("--calibration", default="sample")
    parser.add_argument("--tuning", action="store_true", help="use other texts than the reported ones")
    arguments = parser.parse_args()
    for head_name in arguments.heads:
        head = HEADS[head_name]
        inputs = head.load_inputs(Path(os.environ["OCTAVO_DATA"]), arguments.tuning)
        float_model = octavo.load(head.model, dtype="float32")
        expected = predict_outputs(float_model, inputs)
        error = compute_float_error(float_model, inputs, expected)
        print(f"{head.model}, float: largest difference from transformers {error:.1e}", flush=True)
        for recipe in arguments.recipes:
            with tempfile.TemporaryDirectory() as directory:
                artifact = Path(directory, "artifact")
                octavo.calibrate(float_model, artifact, recipe=recipe, calibration=arguments.calibration)
                actual = predict_outputs(octavo.load(artifact, compile=False), inputs)
            print(f"{head.model}, {recipe}: {head.compare(expected, actual)}", flush=True)


if __name__ == "__main__":
    main()
