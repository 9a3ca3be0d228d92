"""Sentence embeddings. They have no labels, so only their agreement with the float model's is measured."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from octavo.data import ID_FIELD, Field, Row
from octavo.language.sentence_transformers import CONFIG_KEY, EmbeddingSettings
from octavo.mlperf import benchmarks
from octavo.mlperf.metrics.scores import Scores
from octavo.mlperf.tasks.encoder import NUM_SPECIAL_TOKENS, TEXT_COLUMNS, EncodedRow, EncoderTask, Prediction
from octavo.ops.step import Sample


class SentenceEmbeddingTask(EncoderTask):
    benchmark = benchmarks.SENTENCE_EMBEDDING
    output_type = "embedding"
    fields: ClassVar = {
        "text": Field(TEXT_COLUMNS),
        "text_pair": Field(TEXT_COLUMNS, required=False),
        "output": Field((), role="reference", required=False),
        "id": ID_FIELD,
    }

    @property
    def settings(self) -> EmbeddingSettings:
        return getattr(self.config, CONFIG_KEY)

    @property
    def has_references(self) -> bool:
        return False

    @property
    def max_length(self) -> int:
        return min(self.config.max_position_embeddings, self.settings["max_seq_length"] or super().max_length)

    def encode_row(self, row: Row) -> EncodedRow:
        """Encode each text of a pair as its own sample, truncated on the right."""
        texts = [self.settings["prompt"] + text for text in (row["text"], row["text_pair"]) if text is not None]
        token_lists = [self.tokenize(text.lower() if self.settings["do_lower_case"] else text) for text in texts]
        capacity = self.max_length - NUM_SPECIAL_TOKENS
        samples = [self.create_sample(tokens[:capacity]) for tokens in token_lists]
        return EncodedRow(samples, is_truncated=max(map(len, token_lists)) > capacity)

    def get_output_shape(self, sample: Sample) -> tuple[int, int]:
        return 1, len(self.settings["pooling_modes"]) * self.config.hidden_size

    def create_predictions(self, outputs: Sequence[np.ndarray]) -> list[Prediction]:
        """Return the embedding of each row's first text."""
        return [
            Prediction(embedding=row_outputs[0][0].tolist(), truncated=row.is_truncated)
            for row, row_outputs in zip(self.encoded_rows, self.group_by_row(outputs))
        ]

    def score(self, responses: Sequence[bytes], dtype: str | None = None) -> Scores:
        self.parse_responses(responses, dtype)
        return Scores(metrics={}, per_sample={}, predictions=[""] * len(self.rows), references=[])
