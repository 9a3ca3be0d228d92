"""SQuAD v1.1's exact match and F1."""

import re
import string
from collections import Counter
from statistics import fmean

from octavo.mlperf.metrics.scores import Scores

_PUNCTUATION_REMOVAL = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")


def score_answers(predictions: list[str], references: list[list[str]]) -> Scores:
    """Score each prediction against the best of its references, in percent."""
    exact_matches = []
    f1_scores = []
    for prediction, answers in zip(predictions, references, strict=True):
        predicted_words = _normalize_answer(prediction)
        reference_words = [_normalize_answer(answer) for answer in answers]
        exact_matches.append(100.0 if predicted_words in reference_words else 0.0)
        f1_scores.append(100 * max(_compute_f1(predicted_words, words) for words in reference_words))
    per_sample = {"exact_match": exact_matches, "f1": f1_scores}
    metrics = {name: fmean(values) for name, values in per_sample.items()}
    return Scores(metrics, per_sample, predictions, references)


def _normalize_answer(text: str) -> list[str]:
    """Return the lower-case words of `text`, without ASCII punctuation and English articles."""
    return _ARTICLES.sub(" ", text.lower().translate(_PUNCTUATION_REMOVAL)).split()


def _compute_f1(predicted_words: list[str], reference_words: list[str]) -> float:
    overlap = (Counter(predicted_words) & Counter(reference_words)).total()
    if overlap == 0:
        return 0.0
    return 2 * overlap / (len(predicted_words) + len(reference_words))
