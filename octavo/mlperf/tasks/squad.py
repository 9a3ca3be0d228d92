"""MLPerf's BERT benchmark: SQuAD v1.1."""

import functools
import logging
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np

from octavo.data import ID_FIELD, Field, Row
from octavo.data.answers import align_numeric_answer, parse_answers
from octavo.errors import InputError, require_choice
from octavo.mlperf import benchmarks
from octavo.mlperf.metrics.scores import Scores
from octavo.mlperf.metrics.squad import score_answers
from octavo.mlperf.tasks.base import EVALUATION_SPLIT, Task
from octavo.mlperf.tasks.encoder import Prediction, validate_encoder_tokenizer
from octavo.mlperf.tasks.squad_features import MAX_SEQ_LENGTH, Feature, create_features
from octavo.mlperf.tasks.squad_postprocess import extract_answer
from octavo.ops.step import Sample

logger = logging.getLogger(__name__)

BYTES_PER_POSITION = 2 * np.dtype(np.float32).itemsize  # a start logit and an end logit


class SquadTask(Task):
    benchmark = benchmarks.BERT
    output_type = "span"
    hub_dataset = "rajpurkar/squad:"
    id_list_split = EVALUATION_SPLIT
    sample_file = "questions.jsonl"
    fields: ClassVar = {
        "context": Field(("context", "passage", "text", "input", "article")),
        "question": Field(("question",)),
        "output": Field(("answers", "answer", "output"), role="reference", parse=parse_answers),
        "id": ID_FIELD,
    }

    def __init__(self, rows: list[Row], tokenizer: Any, **options: Any) -> None:
        validate_encoder_tokenizer(tokenizer, self.benchmark.name)
        super().__init__(rows, tokenizer, **options)

    @classmethod
    def select_samples(
        cls, rows: Iterable[Row], ids: Sequence[str], tokenizer: Any, source_name: str, config: Any = None
    ) -> list[Sample]:
        """Accept either of MLPerf's lists: question ids, or feature indices."""
        rows = list(rows)
        if not all(entry.isdecimal() for entry in ids) or any(row["id"] in ids for row in rows):
            return super().select_samples(rows, ids, tokenizer, source_name)
        samples = cls(rows, tokenizer).samples
        indices = [int(entry) for entry in ids]
        if max(indices) >= len(samples):
            raise InputError(
                f"the calibration list has the feature index {max(indices)}, but {source_name} has only "
                f"{len(samples):,} features; MLPerf's list indexes the SQuAD v1.1 dev set"
            )
        if len(samples) != cls.benchmark.sample_count:
            logger.warning(
                "the calibration list indexes the %d features of %s; MLPerf's list is for the %d of SQuAD's dev set",
                len(samples),
                source_name,
                cls.benchmark.sample_count,
            )
        return [samples[index] for index in indices]

    @functools.cached_property
    def features(self) -> list[list[Feature]]:
        """The features of each row. A calibration row may have no question."""
        questions = [row["question"] or "" for row in self.rows]
        return create_features(questions, [row["context"] for row in self.rows], self.tokenizer)

    @functools.cached_property
    def samples(self) -> list[Sample]:
        return [feature.sample for row_features in self.features for feature in row_features]

    @property
    def row_indices(self) -> list[int]:
        return [index for index, row_features in enumerate(self.features) for _ in row_features]

    def create_predictions(self, outputs: Sequence[np.ndarray]) -> list[Prediction]:
        """Extract each row's answer from its features' `[num_positions, 2]` logits."""
        return [
            Prediction(answer=extract_answer(row_features, row_logits, self.tokenizer))
            for row_features, row_logits in zip(self.features, self.group_by_row(outputs))
        ]

    def score(self, responses: Sequence[bytes], dtype: str | None = None) -> Scores:
        if dtype is not None:
            require_choice("dtype", dtype, ("float32",))
        logits = [
            _parse_logits(response, sample, index)
            for index, (response, sample) in enumerate(zip(responses, self.samples, strict=True))
        ]
        predictions = [prediction["answer"] for prediction in self.create_predictions(logits)]
        references = [
            [align_numeric_answer(answer, row["context"]) for answer in answers]
            for row, answers in zip(self.rows, self._get_references())
        ]
        return score_answers(predictions, references)


def _parse_logits(response: bytes, sample: Sample, sample_index: int) -> np.ndarray:
    """Return the start and end logits in `response`, as float32 [num_positions, 2]."""
    num_positions, remainder = divmod(len(response), BYTES_PER_POSITION)
    if remainder != 0 or not 0 < num_positions <= MAX_SEQ_LENGTH:
        raise InputError(
            f"the response to sample {sample_index} has {len(response)} bytes; "
            f"expected float32 logits of shape [1..{MAX_SEQ_LENGTH}, 2]"
        )
    logits = np.frombuffer(response, np.float32).reshape(num_positions, 2)
    if np.isnan(logits[: len(sample.tokens)]).any():
        raise InputError(f"the response to sample {sample_index} contains NaN")
    return logits
