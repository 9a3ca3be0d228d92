"""The result of scoring a run."""

import json
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

METRIC_DECIMALS = 4


class Scores(NamedTuple):
    metrics: dict[str, float]  # with MLPerf's names and rounding
    per_sample: dict[str, list[float]]  # each metric's value per question or article, for paired comparisons
    predictions: list[str]
    references: list[str] | list[list[str]]
    warnings: tuple[str, ...] = ()  # why a metric is missing or misleading
    unlabelled_indices: tuple[int, ...] = ()  # rows without a reference; their scores in `per_sample` are 0

    def format_accuracy_text(self) -> str:
        """Return the content of accuracy.txt, in the format that MLPerf's submission checker parses."""
        if "f1" in self.metrics:
            return json.dumps(self.metrics) + "\n"
        return f"\nResults\n\n{self.metrics}\n"


def aggregate_scores(
    row_scores: Mapping[str, Sequence[float]], predictions: list[str], references: Sequence[str | None]
) -> Scores:
    """Average each metric over the rows that have a reference. The others are the `unlabelled_indices`."""
    labelled_indices = [index for index, reference in enumerate(references) if reference is not None]
    if not labelled_indices:
        return Scores({}, {}, predictions, [])
    metrics = {}
    per_sample = {}
    for name, values in row_scores.items():
        metrics[name] = round(fmean(values[index] for index in labelled_indices), METRIC_DECIMALS)
        per_sample[name] = [0.0 if reference is None else value for value, reference in zip(values, references)]
    unlabelled_indices = tuple(index for index, reference in enumerate(references) if reference is None)
    warnings = []
    if unlabelled_indices:
        warnings.append(f"only {len(labelled_indices):,} of the {len(references):,} rows have a reference to score")
    reference_texts = [reference or "" for reference in references]
    return Scores(metrics, per_sample, predictions, reference_texts, tuple(warnings), unlabelled_indices)
