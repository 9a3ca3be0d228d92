"""MLPerf's sliding windows over SQuAD contexts. Each window is one feature, and one LoadGen sample."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from octavo.ops.step import Sample

MAX_SEQ_LENGTH = 384
MAX_QUERY_LENGTH = 64
DOC_STRIDE = 128  # between the starts of consecutive windows; Hugging Face's `stride` is their overlap instead
WINDOW_LENGTH_WEIGHT = 0.01

_WORD = re.compile(r"[^ \t\r\n\u202f]+")  # MLPerf splits on these whitespace characters only


class Document(NamedTuple):
    """A tokenized context."""

    words: list[str]
    tokens: list[int]
    token_to_word: list[int]


class Feature(NamedTuple):
    sample: Sample  # [CLS] question [SEP] window [SEP]
    document: Document
    window: range  # indices into `document.tokens`
    question_windows: list[range]  # the windows of all of this question's features

    def is_max_context(self, token_index: int) -> bool:
        """Return whether this is the window in which the document token has the most context on its shorter side."""

        def compute_context_score(window: range) -> float:
            shorter_side = min(token_index - window.start, window.stop - 1 - token_index)
            return shorter_side + WINDOW_LENGTH_WEIGHT * len(window)

        first_candidate = max(token_index - MAX_SEQ_LENGTH, 0) // DOC_STRIDE
        last_candidate = token_index // DOC_STRIDE
        candidates = self.question_windows[first_candidate : last_candidate + 1]
        containing_windows = [window for window in candidates if token_index in window]
        return max(containing_windows, key=compute_context_score) == self.window


def create_features(questions: Sequence[str], contexts: Sequence[str], tokenizer: Any) -> list[list[Feature]]:
    """Return the features of each question."""
    options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
    words_by_context = {context: _WORD.findall(context) or [""] for context in dict.fromkeys(contexts)}
    encodings = tokenizer(list(words_by_context.values()), is_split_into_words=True, **options).encodings
    documents = {
        context: Document(words, encoding.ids, encoding.word_ids)
        for (context, words), encoding in zip(words_by_context.items(), encodings)
    }
    question_tokens = tokenizer(list(questions), **options)["input_ids"]
    cls_id = tokenizer.cls_token_id
    sep_id = tokenizer.sep_token_id
    return [
        _create_windows([cls_id, *tokens[:MAX_QUERY_LENGTH], sep_id], documents[context], sep_id)
        for tokens, context in zip(question_tokens, contexts)
    ]


def _create_windows(first_segment: list[int], document: Document, sep_id: int) -> list[Feature]:
    capacity = MAX_SEQ_LENGTH - len(first_segment) - 1
    token_count = len(document.tokens)
    starts = range(0, max(token_count - capacity, 0) + DOC_STRIDE, DOC_STRIDE)
    windows = [range(start, min(start + capacity, token_count)) for start in starts]
    features = []
    for window in windows:
        tokens = [*first_segment, *document.tokens[window.start : window.stop], sep_id]
        features.append(Feature(Sample(tokens, len(first_segment)), document, window, windows))
    return features
