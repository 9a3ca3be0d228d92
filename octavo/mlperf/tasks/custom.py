"""The user's own generation task: messages, prompts or token ids, scored by exact match and ROUGE."""

import copy
import functools
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from octavo.data import ColumnMapper, DataSource, Row
from octavo.data.columns import report_row_errors
from octavo.data.prompts import PROMPT_FIELDS, PromptMapper
from octavo.errors import InputError
from octavo.generators.search import Decoding
from octavo.language.chat import encode_messages
from octavo.language.tokenizer import encode_prompt
from octavo.mlperf import benchmarks
from octavo.mlperf.metrics import rouge
from octavo.mlperf.metrics.scores import Scores, aggregate_scores
from octavo.mlperf.tasks.base import NO_TEMPLATE, Task
from octavo.mlperf.tasks.text_generation import parse_token_ids
from octavo.ops.step import Sample

CHAT_TEMPLATE = "chat"


def encode_prompt_row(row: Row, tokenizer: Any) -> list[int]:
    """Return the tokens of a row of `PromptMapper`, including a conversation's final assistant message."""
    with report_row_errors(row):
        if row["messages"] is not None:
            return encode_messages(tokenizer, row["messages"], row["tools"])
        if row["input_ids"] is not None:
            return row["input_ids"]
        return encode_prompt(tokenizer, row["prompt"])


def get_template_name(rows: Sequence[Row]) -> str:
    return CHAT_TEMPLATE if any(row["messages"] is not None for row in rows) else NO_TEMPLATE


class CustomTask(Task):
    benchmark = benchmarks.CUSTOM
    output_type = "tokens"
    fields = PROMPT_FIELDS
    sample_file = "articles.jsonl"
    decoding = Decoding(max_new_tokens=128, min_new_tokens=1)

    def __init__(self, rows: list[Row], tokenizer: Any, **options: Any) -> None:
        super().__init__(rows, tokenizer, **options)
        self.rows = [_move_answer_to_reference(row) for row in rows]

    @classmethod
    def get_hub_source(cls, split: str, *, option: str) -> str:
        raise InputError(f"the custom benchmark has no dataset; give {option} rows with messages, prompt or input_ids")

    @classmethod
    def create_mapper(cls, columns: Mapping[str, str] | None, *, read_references: bool) -> ColumnMapper:
        return PromptMapper(columns, read_references=read_references)

    @classmethod
    def create_calibration_mapper(cls, source: DataSource, columns: Mapping[str, str] | None) -> ColumnMapper:
        return PromptMapper(columns, read_references=False, on_unused_input="warn")

    @classmethod
    def get_unavailable_metrics(cls) -> dict[str, str]:
        return rouge.get_unavailable_metrics()

    @property
    def template(self) -> str:
        return get_template_name(self.rows)

    @functools.cached_property
    def samples(self) -> list[Sample]:
        return [Sample(encode_prompt_row(row, self.tokenizer)) for row in self.rows]

    @property
    def sample_count(self) -> int:
        return len(self.rows)  # scoring a log does not tokenize the prompts

    def score(self, responses: Sequence[bytes], dtype: str | None = None) -> Scores:
        completions = parse_token_ids(responses, dtype, self.vocab_size)
        predictions = self.tokenizer.batch_decode(completions, skip_special_tokens=True)
        references = [row["output"] for row in self.rows]
        reference_texts = [reference or "" for reference in references]
        text_scores = rouge.score_texts(predictions, reference_texts, [len(tokens) for tokens in completions])

        # ROUGE is averaged again, over only the rows that have a reference. The lengths cover all rows.
        row_scores = {"exact_match": list(map(_score_exact_match, predictions, reference_texts))}
        row_scores |= {name: values for name, values in text_scores.per_sample.items() if name in rouge.ROUGE_METRICS}
        scores = aggregate_scores(row_scores, predictions, references)
        return scores._replace(
            metrics=scores.metrics | _select_lengths(text_scores.metrics),
            per_sample=scores.per_sample | _select_lengths(text_scores.per_sample),
            warnings=scores.warnings + text_scores.warnings,
        )


def _move_answer_to_reference(row: Row) -> Row:
    """Remove a final assistant message from the prompt. It is the reference, unless the row has an `output`."""
    messages = row["messages"]
    if messages is None or messages[-1]["role"] != "assistant":
        return row
    with report_row_errors(row):
        if len(messages) == 1 or messages[-2]["role"] == "assistant":
            raise InputError("the final assistant message is the reference, but it answers no other role's message")
    moved_row = copy.copy(row)
    moved_row["messages"] = messages[:-1]
    moved_row["output"] = row["output"] or messages[-1]["content"] or None
    return moved_row


def _score_exact_match(prediction: str, reference: str) -> float:
    """Compare the texts apart from surrounding whitespace and Unicode composition."""
    is_equal = unicodedata.normalize("NFC", prediction.strip()) == unicodedata.normalize("NFC", reference.strip())
    return 100.0 if is_equal else 0.0


def _select_lengths(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in metrics.items() if name not in rouge.ROUGE_METRICS}
