"""Classification of a text or of a pair of texts. A reranker is a classifier of pairs with one logit."""

import logging
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from octavo.data import ID_FIELD, Field, Row
from octavo.data.columns import report_row_errors
from octavo.mlperf import benchmarks
from octavo.mlperf.metrics.scores import Scores, aggregate_scores
from octavo.mlperf.tasks.encoder import NUM_SPECIAL_TOKENS, TEXT_COLUMNS, EncodedRow, EncoderTask, Prediction
from octavo.mlperf.tasks.labels import UNLABELLED_INDICES, parse_label, parse_number
from octavo.ops.step import Sample

logger = logging.getLogger(__name__)

BINARY_LABELS = {0: "0", 1: "1"}  # of a model with one logit, whose sign selects the label
LABEL_SEPARATOR = ", "


class SequenceClassificationTask(EncoderTask):
    benchmark = benchmarks.SEQUENCE_CLASSIFICATION
    output_type = "classes"
    sample_file = "questions.jsonl"
    fields: ClassVar = {
        "text": Field(TEXT_COLUMNS),
        "text_pair": Field(TEXT_COLUMNS, required=False),
        "output": Field(("label", "labels"), role="reference", required=False, parse=lambda value: value),
        "id": ID_FIELD,
    }

    def __init__(self, rows: list[Row], tokenizer: Any, **options: Any) -> None:
        super().__init__(rows, tokenizer, **options)
        self._id2label = BINARY_LABELS if self.config.num_labels == 1 else self.config.id2label
        self._is_multi_label = self.config.problem_type == "multi_label_classification"
        self._references = self._parse_references()

    @property
    def has_references(self) -> bool:
        return any(reference is not None for reference in self._references)

    def encode_row(self, row: Row) -> EncodedRow:
        """Truncate on the right, and the longer text of a pair first, as transformers does."""
        first = self.tokenize(row["text"])
        capacity = self.max_length - NUM_SPECIAL_TOKENS
        if row["text_pair"] is None:
            return EncodedRow([self.create_sample(first[:capacity])], is_truncated=len(first) > capacity)
        second = self.tokenize(row["text_pair"])
        capacity -= 1  # the second [SEP]
        shorter_limit = min(len(first), len(second), capacity // 2)
        first_limit = shorter_limit if len(first) <= len(second) else capacity - shorter_limit
        sample = self.create_sample(first[:first_limit], second[: capacity - first_limit])
        return EncodedRow([sample], is_truncated=len(first) + len(second) > capacity)

    def get_output_shape(self, sample: Sample) -> tuple[int, int]:
        return 1, self.config.num_labels

    def create_predictions(self, outputs: Sequence[np.ndarray]) -> list[Prediction]:
        predictions = []
        for output, row in zip(outputs, self.encoded_rows, strict=True):
            prediction = Prediction(logits=output[0].tolist(), truncated=row.is_truncated)
            if self._is_multi_label:
                prediction["labels"] = self._select_labels(output[0])
            elif self.config.num_labels > 1 and self.config.problem_type != "regression":
                prediction["label"] = self._select_labels(output[0])[0]
            predictions.append(prediction)
        return predictions

    def score(self, responses: Sequence[bytes], dtype: str | None = None) -> Scores:
        outputs = self.parse_responses(responses, dtype)
        predictions = [LABEL_SEPARATOR.join(self._select_labels(output[0])) for output in outputs]
        accuracies = [100.0 if actual == expected else 0.0 for actual, expected in zip(predictions, self._references)]
        return aggregate_scores({"accuracy": accuracies}, predictions, self._references)

    def _select_labels(self, logits: np.ndarray) -> list[str]:
        if len(logits) == 1:
            indices = [1 if logits[0] > 0 else 0]
        elif self._is_multi_label:
            indices = np.flatnonzero(logits > 0).tolist()
        else:
            indices = [int(logits.argmax())]
        return [self._id2label[index] for index in indices]

    def _parse_references(self) -> list[str | None]:
        values = [row["output"] for row in self.rows if row["output"] is not None]
        has_scores = self.config.problem_type == "regression" and self.config.num_labels > 1
        if self.config.num_labels == 1:
            has_scores = any(parse_number(value) not in (None, *BINARY_LABELS, *UNLABELLED_INDICES) for value in values)
        if values and has_scores:
            logger.warning("the labels of %s are scores, not classes, so accuracy is not computed", self.data)
            return [None] * len(self.rows)
        references = []
        for row in self.rows:
            with report_row_errors(row):
                references.append(None if row["output"] is None else self._parse_reference(row["output"]))
        return references

    def _parse_reference(self, value: Any) -> str | None:
        """Return the names of the labels. A multi-label row lists its labels, or has a 0 or 1 for every class."""
        is_list = self._is_multi_label and isinstance(value, list | tuple | np.ndarray)
        entries = list(value) if is_list else [value]
        if is_list and len(entries) == self.config.num_labels and all(entry in (0, 1) for entry in entries):
            entries = np.flatnonzero(entries).tolist()
        indices = {parse_label(entry, self._id2label) for entry in entries}
        if None in indices:
            return None
        return LABEL_SEPARATOR.join(name for index, name in sorted(self._id2label.items()) if index in indices)
