"""Names of the real checkpoints, and paths of the public data under `OCTAVO_DATA` (see docs/accuracy.md)."""

import json
import os
from pathlib import Path

import pytest

from octavo.language.tokenizer import load_tokenizer

BERT = "google-bert/bert-large-uncased-whole-word-masking-finetuned-squad"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = Path(os.environ.get("OCTAVO_DATA") or "no-data").resolve()
SQUAD = DATA / "squad/dev-v1.1.json"
ARTICLES = DATA / "cnn_dailymail/cnn_eval.json"
CALIBRATION_ARTICLES = DATA / "cnn_dailymail/cnn_dailymail_calibration.json"
WIKITEXT = DATA / "wikitext2/wiki.test.raw"

CALIBRATION_ARTICLE_COUNT = 32
MIN_CALIBRATION_TOKENS = 512

needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="OCTAVO_DATA is not set to a directory")


def load_standard_calibration():
    """Return the first 32 calibration articles that have at least 512 SmolLM2 tokens."""
    tokenizer = load_tokenizer(SMOLLM2)
    articles = [row["input"] for row in json.loads(CALIBRATION_ARTICLES.read_text())]
    long_articles = [article for article in articles if len(tokenizer(article).input_ids) >= MIN_CALIBRATION_TOKENS]
    return long_articles[:CALIBRATION_ARTICLE_COUNT]
