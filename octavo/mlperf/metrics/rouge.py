"""ROUGE and output lengths, as MLPerf's text generation benchmarks compute them.

The values equal `rouge_score`'s, and only its tokenizer is used: it stems every word again and fills each longest
common subsequence (LCS) table cell by cell, which takes minutes for a full dataset.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from statistics import fmean
from types import SimpleNamespace

from octavo.mlperf.metrics.scores import Scores
from octavo.utils.logging import track_progress

ROUGE_METRICS = ("rouge1", "rouge2", "rougeL", "rougeLsum")
SENTENCE_METRICS = ("rougeLsum", "gen_len")  # these need NLTK's sentence splitter
MISSING_PUNKT_REASON = "NLTK's punkt_tab data is not installed; run `python -m nltk.downloader punkt_tab`"

Words = list[str]


def get_unavailable_metrics() -> dict[str, str]:
    """Map each metric that cannot be computed on this machine to the reason."""
    import nltk

    try:
        nltk.sent_tokenize("")
    except LookupError:
        return dict.fromkeys(SENTENCE_METRICS, MISSING_PUNKT_REASON)
    return {}


def score_texts(predictions: list[str], references: list[str], token_counts: list[int]) -> Scores:
    """Compute the mean ROUGE F-measures in percent, and the predictions' lengths in characters and tokens."""
    warnings = _check_reference_script(references)
    unavailable_metrics = get_unavailable_metrics()
    if unavailable_metrics:
        warnings.append(f"{' and '.join(unavailable_metrics)} were not computed: {MISSING_PUNKT_REASON}")
    else:
        predictions = [_split_sentences(text) for text in predictions]
        references = [_split_sentences(text) for text in references]

    f_measures = _score_pairs(predictions, references)
    per_sample = {
        name: [100.0 * sample_scores[name] for sample_scores in f_measures]
        for name in ROUGE_METRICS
        if name not in unavailable_metrics
    }
    metrics = {name: round(fmean(values), 4) for name, values in per_sample.items()}
    if "gen_len" not in unavailable_metrics:
        per_sample["gen_len"] = [len(prediction) for prediction in predictions]
        metrics["gen_len"] = sum(per_sample["gen_len"])
    per_sample["tokens_per_sample"] = list(token_counts)
    metrics["gen_num"] = len(predictions)
    metrics["gen_tok_len"] = sum(token_counts)
    metrics["tokens_per_sample"] = round(fmean(token_counts), 1)
    return Scores(metrics, per_sample, predictions, references, tuple(warnings))


def compute_f_measures(reference: list[Words], prediction: list[Words]) -> dict[str, float]:
    """Compute each of ROUGE_METRICS, from 0 to 1, for two texts given as lists of sentences."""
    reference_words = list(itertools.chain.from_iterable(reference))
    predicted_words = list(itertools.chain.from_iterable(prediction))
    predicted_unigrams = Counter(predicted_words)
    word_count = max(len(reference_words) + len(predicted_words), 1)

    reference_bigrams = Counter(itertools.pairwise(reference_words))
    predicted_bigrams = Counter(itertools.pairwise(predicted_words))
    bigram_count = max(reference_bigrams.total() + predicted_bigrams.total(), 1)

    lcs_length = _build_lcs_table(reference_words, predicted_words)[-1].bit_count()
    union_lcs_words: Counter[str] = Counter()
    for sentence in reference:
        indices = {index for candidate in prediction for index in _iter_lcs_indices(sentence, candidate)}
        union_lcs_words.update(sentence[index] for index in indices)

    return {
        "rouge1": 2 * (Counter(reference_words) & predicted_unigrams).total() / word_count,
        "rouge2": 2 * (reference_bigrams & predicted_bigrams).total() / bigram_count,
        "rougeL": 2 * lcs_length / word_count,
        "rougeLsum": 2 * (union_lcs_words & predicted_unigrams).total() / word_count,
    }


def _check_reference_script(references: list[str]) -> list[str]:
    """Return a warning if ROUGE's tokenizer discards most of any reference."""
    row_numbers = [number for number, text in enumerate(references, start=1) if _is_mostly_non_ascii(text)]
    if not row_numbers:
        return []
    return [
        f"ROUGE ignores all characters except a-z and 0-9, and so most of {len(row_numbers):,} of the "
        f"{len(references):,} references (first: row {row_numbers[0]}); the scores equal MLPerf's scorer's, "
        "but do not measure the quality of those outputs"
    ]


def _is_mostly_non_ascii(text: str) -> bool:
    if text.isascii():
        return False
    letters = "".join(filter(str.isalpha, text))
    return len(letters.encode("ascii", errors="ignore")) < len(letters) / 2


def _split_sentences(text: str) -> str:
    """Put each sentence on its own line."""
    import nltk

    return "\n".join(nltk.sent_tokenize(text.strip()))


def _score_pairs(predictions: list[str], references: list[str]) -> list[dict[str, float]]:
    import nltk
    from rouge_score.tokenize import tokenize

    stemmer = SimpleNamespace(stem=functools.cache(nltk.PorterStemmer().stem))

    def tokenize_lines(text: str) -> list[Words]:
        return [tokenize(line, stemmer) for line in text.split("\n")]

    pairs = track_progress(zip(references, predictions, strict=True), "scoring", len(references))
    return [
        compute_f_measures(tokenize_lines(reference), tokenize_lines(prediction)) for reference, prediction in pairs
    ]


def _build_lcs_table(reference: Words, prediction: Words) -> list[int]:
    """Build the bit-parallel LCS table: bit j of row i is set if `prediction[j]` extends the LCS of `reference[:i]`."""
    position_masks = dict.fromkeys(prediction, 0)
    for index, word in enumerate(prediction):
        position_masks[word] |= 1 << index
    rows = [0]
    for word in reference:
        candidates = rows[-1] | position_masks.get(word, 0)
        rows.append(candidates & ~(candidates - ((rows[-1] << 1) | 1)))
    return rows


def _iter_lcs_indices(reference: Words, prediction: Words) -> Iterator[int]:
    """Yield the indices in `reference` of one LCS, breaking ties as `rouge_score` does."""
    rows = _build_lcs_table(reference, prediction)
    i = len(reference)
    j = len(prediction)
    prefix_mask = (1 << j) - 1  # the LCS length of reference[:i] and prediction[:j] is the bit count of rows[i] & mask
    while rows[i] & prefix_mask:
        if reference[i - 1] == prediction[j - 1]:
            i -= 1
            j -= 1
            prefix_mask >>= 1
            yield i
        elif (rows[i] & (prefix_mask >> 1)).bit_count() > (rows[i - 1] & prefix_mask).bit_count():
            j -= 1
            prefix_mask >>= 1
        else:
            i -= 1
