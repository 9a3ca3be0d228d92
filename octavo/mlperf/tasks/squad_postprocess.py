"""Extraction of the answer text from start and end logits, as MLPerf's scorer does it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from octavo.mlperf.tasks.squad_features import Document, Feature

N_BEST_SIZE = 20
MAX_ANSWER_LENGTH = 30
NO_ANSWER = "empty"


class _Span(NamedTuple):
    score: float
    start: int  # indices into the document's tokens, both inclusive
    end: int


def extract_answer(features: Sequence[Feature], logits: Sequence[np.ndarray], tokenizer: Any) -> str:
    """Return the text of one question's best span. `logits` holds one [num_positions, 2] array per feature."""
    candidates = [_find_best_span(feature, feature_logits) for feature, feature_logits in zip(features, logits)]
    spans = [span for span in candidates if span is not None]
    if not spans:
        return NO_ANSWER
    best_span = max(spans, key=lambda span: span.score)
    return _get_span_text(features[0].document, best_span, tokenizer)


def _find_best_span(feature: Feature, logits: np.ndarray) -> _Span | None:
    """Return the best valid pair of the N_BEST_SIZE start and end positions, which are ranked before filtering."""
    top_positions = np.argsort(-logits, axis=0, kind="stable")[:N_BEST_SIZE]
    start_positions, end_positions = top_positions.T
    position_to_token = feature.window.start - (feature.sample.second_segment or 0)
    starts = start_positions + position_to_token
    ends = end_positions + position_to_token

    is_valid_start = np.array([start in feature.window and feature.is_max_context(start) for start in starts.tolist()])
    lengths = ends - starts[:, None] + 1
    is_valid = is_valid_start[:, None] & (ends < feature.window.stop) & (lengths >= 1) & (lengths <= MAX_ANSWER_LENGTH)
    if not is_valid.any():
        return None
    scores = logits[start_positions, 0].astype(np.float64)[:, None] + logits[end_positions, 1]
    valid_pairs = np.flatnonzero(is_valid)
    best_pair = int(valid_pairs[scores[is_valid].argmax()])
    start_rank, end_rank = divmod(best_pair, len(ends))
    return _Span(scores[start_rank, end_rank], starts[start_rank], ends[end_rank])


def _get_span_text(document: Document, span: _Span, tokenizer: Any) -> str:
    """Return the span in the context's own spelling, without the adjacent punctuation that its words include."""
    first_word = document.token_to_word[span.start]
    last_word = document.token_to_word[span.end]
    original_text = " ".join(document.words[first_word : last_word + 1])
    normalized_text = _apply_basic_tokenization(original_text, tokenizer)

    wordpieces = " ".join(tokenizer.convert_ids_to_tokens(document.tokens[span.start : span.end + 1]))
    span_text = " ".join(wordpieces.replace(" ##", "").replace("##", "").split())

    # The two texts are aligned by their non-space characters, which fails if normalization changed their number.
    character_indices = [index for index, character in enumerate(original_text) if character != " "]
    is_aligned = len(character_indices) == _count_non_spaces(normalized_text)
    if not span_text or span_text not in normalized_text or not is_aligned:
        return original_text
    first_character = _count_non_spaces(normalized_text[: normalized_text.index(span_text)])
    last_character = first_character + _count_non_spaces(span_text) - 1
    return original_text[character_indices[first_character] : character_indices[last_character] + 1]


def _apply_basic_tokenization(text: str, tokenizer: Any) -> str:
    """Apply the steps that precede WordPiece, such as lower-casing and splitting at punctuation."""
    backend = tokenizer.backend_tokenizer
    if backend.normalizer is not None:
        text = backend.normalizer.normalize_str(text)
    if backend.pre_tokenizer is not None:
        text = " ".join(word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text))
    return text


def _count_non_spaces(text: str) -> int:
    return len(text) - text.count(" ")
