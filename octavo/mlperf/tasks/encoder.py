"""The base class of the classification and embedding tasks, which run an encoder on the user's own texts."""

import functools
import logging
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np

from octavo.data import SAMPLE, Row
from octavo.errors import InputError, require_choice
from octavo.mlperf.tasks.base import NO_TEMPLATE, Task
from octavo.ops.step import Sample

logger = logging.getLogger(__name__)

_FIRST_TEXT_COLUMNS = ("query", "question", "premise", "anchor", "sentence1", "text1")
_GENERIC_COLUMNS = ("sentence", "text", "input", "article")
_PAIR_COLUMNS = ("text_pair", "pair", "hypothesis", "positive", "sentence2", "text2", "passage", "document", "context")
# A row's text is in the first of these columns that it has, and the second text of a pair in the next.
TEXT_COLUMNS = _FIRST_TEXT_COLUMNS + _GENERIC_COLUMNS + _PAIR_COLUMNS
NUM_SPECIAL_TOKENS = 2  # [CLS] and [SEP]


class WordLabel(TypedDict):
    word: str
    label: str


class Prediction(TypedDict, total=False):
    """An encoder's result for one row. Its head determines the keys."""

    answer: str
    logits: list[float] | list[list[float]]  # [num_labels], or [num_tokens, num_labels] for token classification
    label: str  # of a single-label classifier
    labels: list[str]  # one for each token, or those that a multi-label classifier selects
    tokens: list[str]
    words: list[WordLabel]
    embedding: list[float]
    truncated: bool


class EncodedRow(NamedTuple):
    samples: list[Sample]
    is_truncated: bool = False


def validate_encoder_tokenizer(tokenizer: Any, benchmark_name: str) -> None:
    name = f"the tokenizer {type(tokenizer).__name__}"
    if tokenizer.cls_token_id is None or tokenizer.sep_token_id is None:
        raise InputError(f"the {benchmark_name} benchmark needs [CLS] and [SEP] tokens, which {name} lacks")
    if not tokenizer.is_fast:
        raise InputError(
            f"the {benchmark_name} benchmark needs a fast tokenizer to map tokens to words, and {name} is implemented "
            "in Python; pass --tokenizer with the model's vocab.txt or a fast tokenizer"
        )


class EncoderTask(Task):
    """A response is the float32 result of `Network.pool`. Rows need no labels."""

    sample_file = "articles.jsonl"

    def __init__(self, rows: list[Row], tokenizer: Any, **options: Any) -> None:
        validate_encoder_tokenizer(tokenizer, self.benchmark.name)
        super().__init__(rows, tokenizer, **options)
        if self.config is None:
            raise ValueError(f"the {self.benchmark.name} task needs the model's config")

    @abstractmethod
    def encode_row(self, row: Row) -> EncodedRow: ...

    @abstractmethod
    def get_output_shape(self, sample: Sample) -> tuple[int, int]: ...

    @abstractmethod
    def create_predictions(self, outputs: Sequence[np.ndarray]) -> list[Prediction]:
        """Convert one output per sample to one prediction per row."""

    @classmethod
    def get_hub_source(cls, split: str, *, option: str) -> str:
        return SAMPLE

    @property
    def template(self) -> str:
        return NO_TEMPLATE

    @property
    def max_length(self) -> int:
        """The maximum number of tokens in a sample, including special tokens."""
        return min(self.config.max_position_embeddings, self.tokenizer.model_max_length)

    @functools.cached_property
    def encoded_rows(self) -> list[EncodedRow]:
        encoded_rows = [self.encode_row(row) for row in self.rows]
        truncated_count = sum(1 for row in encoded_rows if row.is_truncated)
        if truncated_count > 0:
            logger.warning(
                "%d of %d inputs are truncated to the model's limit of %d tokens",
                truncated_count,
                len(encoded_rows),
                self.max_length,
            )
        return encoded_rows

    @functools.cached_property
    def samples(self) -> list[Sample]:
        return [sample for row in self.encoded_rows for sample in row.samples]

    @property
    def row_indices(self) -> list[int]:
        return [index for index, row in enumerate(self.encoded_rows) for _ in row.samples]

    def parse_responses(self, responses: Sequence[bytes], dtype: str | None) -> list[np.ndarray]:
        """Validate each sample's response, and convert it to a float32 array of `get_output_shape(sample)`."""
        if dtype is not None:
            require_choice("dtype", dtype, ("float32",))
        outputs = []
        for index, (response, sample) in enumerate(zip(responses, self.samples, strict=True)):
            shape = self.get_output_shape(sample)
            if len(response) != np.prod(shape) * np.dtype(np.float32).itemsize:
                raise InputError(
                    f"the response to sample {index} has {len(response)} bytes; expected float32 {list(shape)}"
                )
            output = np.frombuffer(response, np.float32).reshape(shape)
            if np.isnan(output).any():
                raise InputError(f"the response to sample {index} contains NaN")
            outputs.append(output)
        return outputs

    def tokenize(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def create_sample(self, first: Sequence[int], second: Sequence[int] | None = None) -> Sample:
        """Return `[CLS] first [SEP]` or, for a pair, `[CLS] first [SEP] second [SEP]`."""
        tokens = [self.tokenizer.cls_token_id, *first, self.tokenizer.sep_token_id]
        if second is None:
            return Sample(tokens)
        return Sample([*tokens, *second, self.tokenizer.sep_token_id], second_segment=len(tokens))
