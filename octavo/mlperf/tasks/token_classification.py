"""Classification of each token, as in named-entity recognition. A word has the label of its first token."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, ClassVar, NamedTuple

import numpy as np

from octavo.data import ID_FIELD, Field, Row
from octavo.data.columns import report_row_errors
from octavo.data.values import parse_list, parse_text
from octavo.errors import InputError
from octavo.mlperf import benchmarks
from octavo.mlperf.metrics.scores import Scores, aggregate_scores
from octavo.mlperf.tasks.encoder import NUM_SPECIAL_TOKENS, TEXT_COLUMNS, EncodedRow, EncoderTask, Prediction, WordLabel
from octavo.mlperf.tasks.labels import parse_label
from octavo.ops.step import Sample

IGNORED_LABEL = "_"  # in a reference


def _parse_text_or_words(value: Any) -> str | list[str]:
    if isinstance(value, str | int | float):
        text = parse_text(value)
        if not text.startswith(("['", '["')):  # a list that was saved in a table's cell
            return text
    return [parse_text(word) for word in parse_list(value, "a text or a list of words")]


def _parse_labels(value: Any) -> list[Any]:
    is_plain_text = isinstance(value, str) and not value.startswith("[")
    return value.split() if is_plain_text else parse_list(value, "a label for each word")


class _TokenizedText(NamedTuple):
    tokens: list[int]
    words: list[str]
    word_starts: dict[int, int]  # a word's index -> its first token's; a word of only control characters has no token


class TokenClassificationTask(EncoderTask):
    benchmark = benchmarks.TOKEN_CLASSIFICATION
    output_type = "classes"
    fields: ClassVar = {
        "text": Field(("tokens", "words", *TEXT_COLUMNS), parse=_parse_text_or_words),
        "text_pair": Field(TEXT_COLUMNS, required=False),
        "output": Field(("ner_tags", "tags", "labels"), role="reference", required=False, parse=_parse_labels),
        "id": ID_FIELD,
    }

    def __init__(self, rows: list[Row], tokenizer: Any, **options: Any) -> None:
        super().__init__(rows, tokenizer, **options)
        self._references = []
        for row in rows:
            with report_row_errors(row):
                self._references.append(self._parse_reference(row))

    @property
    def has_references(self) -> bool:
        return any(reference is not None for reference in self._references)

    def encode_row(self, row: Row) -> EncodedRow:
        """Split a long text into consecutive windows, so that every token gets a label."""
        texts = self._tokenize_row(row)
        return EncodedRow([self.create_sample(window) for text in texts for window in self._iter_windows(text)])

    def get_output_shape(self, sample: Sample) -> tuple[int, int]:
        return len(sample.tokens), self.config.num_labels

    def create_predictions(self, outputs: Sequence[np.ndarray]) -> list[Prediction]:
        predictions = []
        for row, encoded_row, row_outputs in zip(self.rows, self.encoded_rows, self.group_by_row(outputs)):
            logits = np.concatenate(row_outputs)
            token_ids = [token for sample in encoded_row.samples for token in sample.tokens]
            prediction = Prediction(
                tokens=self.tokenizer.convert_ids_to_tokens(token_ids),
                labels=self._select_labels(logits),
                logits=logits.tolist(),
                words=self._predict_word_labels(row, row_outputs),
            )
            predictions.append(prediction)
        return predictions

    def score(self, responses: Sequence[bytes], dtype: str | None = None) -> Scores:
        """A row's accuracy is the percentage of its labelled words that get their label."""
        outputs = self.group_by_row(self.parse_responses(responses, dtype))
        predictions = []
        accuracies = []
        for row, row_outputs, reference in zip(self.rows, outputs, self._references):
            labels = [word["label"] for word in self._predict_word_labels(row, row_outputs)]
            predictions.append(" ".join(labels))
            accuracies.append(0.0 if reference is None else _compute_word_accuracy(labels, reference))
        references = [None if reference is None else " ".join(reference) for reference in self._references]
        return aggregate_scores({"accuracy": accuracies}, predictions, references)

    def _select_labels(self, logits: np.ndarray) -> list[str]:
        return [self.config.id2label[index] for index in logits.argmax(1).tolist()]

    def _predict_word_labels(self, row: Row, row_outputs: list[np.ndarray]) -> list[WordLabel]:
        labels = self._select_labels(np.concatenate([window_logits[1:-1] for window_logits in row_outputs]))
        word_labels = []
        offset = 0
        for text in self._tokenize_row(row):
            for index, word in enumerate(text.words):
                label = labels[offset + text.word_starts[index]] if index in text.word_starts else IGNORED_LABEL
                word_labels.append(WordLabel(word=word, label=label))
            offset += len(text.tokens)
        return word_labels

    def _parse_reference(self, row: Row) -> list[str] | None:
        """Return each word's label name, or None if no word of `row` is labelled."""
        if row["output"] is None:
            return None
        word_count = len(_split_words(row["text"]))
        if len(row["output"]) != word_count:
            raise InputError(f"the number of labels ({len(row['output'])}) differs from that of words ({word_count})")
        indices = [parse_label(label, self.config.id2label) for label in row["output"]]
        if all(index is None for index in indices):
            return None
        return [IGNORED_LABEL if index is None else self.config.id2label[index] for index in indices]

    def _tokenize_row(self, row: Row) -> list[_TokenizedText]:
        """Tokenize the row's words or else each of its texts. A `text` column beside words only repeats them."""
        if isinstance(row["text"], list) or row["output"] is not None:
            return [self._tokenize_text(_split_words(row["text"]))]
        return [self._tokenize_text(text) for text in (row["text"], row["text_pair"]) if text is not None]

    def _tokenize_text(self, text: str | list[str]) -> _TokenizedText:
        is_split = isinstance(text, list)
        output = self.tokenizer([text], is_split_into_words=is_split, add_special_tokens=False, verbose=False)
        encoding = output.encodings[0]
        word_starts: dict[int, int] = {}
        character_spans: dict[int, slice] = {}
        for token_index, (word_index, (start, end)) in enumerate(zip(encoding.word_ids, encoding.offsets)):
            word_starts.setdefault(word_index, token_index)
            word_start = character_spans[word_index].start if word_index in character_spans else start
            character_spans[word_index] = slice(word_start, end)
        if isinstance(text, list):
            return _TokenizedText(encoding.ids, text, word_starts)
        words = [text[span] for span in character_spans.values()]
        return _TokenizedText(encoding.ids, words, dict(enumerate(word_starts.values())))

    def _iter_windows(self, text: _TokenizedText) -> Iterator[list[int]]:
        """Yield at least one window. Each ends between two words, unless one word fills it."""
        capacity = self.max_length - NUM_SPECIAL_TOKENS
        word_starts = set(text.word_starts.values())
        start = 0
        while len(text.tokens) - start > capacity:
            end = max(word_starts.intersection(range(start + 1, start + capacity + 1)), default=start + capacity)
            yield text.tokens[start:end]
            start = end
        yield text.tokens[start:]


def _compute_word_accuracy(labels: Sequence[str], reference: Sequence[str]) -> float:
    return fmean(
        100 if actual == expected else 0 for actual, expected in zip(labels, reference) if expected != IGNORED_LABEL
    )


def _split_words(text: str | list[str]) -> list[str]:
    return text.split() if isinstance(text, str) else text
