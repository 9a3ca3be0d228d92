"""The samples that a result shows: each prompt with the outputs of the float and the quantized model."""

from collections.abc import Sequence
from typing import TypedDict

from octavo.mlperf.metrics.scores import Scores
from octavo.mlperf.tasks import Task
from octavo.workflow.common.fidelity_statistics import SampleFidelity

MAX_EXAMPLES = 8
MAX_PROMPT_CHARACTERS = 1000
ELLIPSIS = " […] "


class Example(TypedDict):
    index: int  # of the row, from 0
    prompt: str
    reference: str | None
    kl: float
    float: str
    quantized: str


def select_examples(
    task: Task, fidelities: Sequence[SampleFidelity], float_scores: Scores, quantized_scores: Scores
) -> list[Example]:
    """Return the rows with the largest KL divergence, those whose output changed first."""

    def get_rank(index: int) -> tuple[bool, float]:
        return float_scores.predictions[index] != quantized_scores.predictions[index], fidelities[index].kl

    return [
        Example(
            index=index,
            prompt=decode_prompt(task, index),
            reference=get_reference_text(float_scores, index),
            kl=fidelities[index].kl,
            float=float_scores.predictions[index],
            quantized=quantized_scores.predictions[index],
        )
        for index in sorted(range(len(fidelities)), key=get_rank, reverse=True)[:MAX_EXAMPLES]
    ]


def decode_prompt(task: Task, row_index: int) -> str:
    """Return the model's input for a row, with its template and special tokens. The middle of a long one is cut."""
    sample = task.samples[task.row_indices.index(row_index)]
    text = task.tokenizer.decode(list(sample.tokens))
    if len(text) <= MAX_PROMPT_CHARACTERS:
        return text
    return text[: MAX_PROMPT_CHARACTERS // 2] + ELLIPSIS + text[-MAX_PROMPT_CHARACTERS // 2 :]


def get_reference_text(scores: Scores, row_index: int) -> str | None:
    """Return the row's first reference, or None if the data has none."""
    reference = scores.references[row_index] if scores.references else None
    if isinstance(reference, list):
        return reference[0] if reference else None
    return reference or None
