"""The baseline file of `gate`. It holds hashes and scores, and no text of the data or of the outputs."""

import json
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, model_validator

from octavo.errors import InputError
from octavo.utils.output_file import write_text
from octavo.utils.text_io import MAX_DATA_BYTES, read_json

KL = "kl"


class SampleRecord(BaseModel):
    """One row of the data.

    Attributes:
        input: A hash of the row.
        output: A hash of the model's output text.
        metrics: Task scores from 0 to 100, and the mean KL divergence from the float model.
        predictions: The number of distributions in that mean.
        margin: For an encoder, the smallest difference between the two largest logits of a prediction.
        labelled: False if other rows have a reference and this one has none. Its task scores are then ignored.
    """

    model_config = ConfigDict(allow_inf_nan=False)

    input: str
    output: str
    metrics: dict[str, Annotated[float, Field(ge=0)]]
    predictions: PositiveInt = 1
    margin: float = 0.0
    labelled: bool = True


class Baseline(BaseModel):
    """`row_limit`, `benchmark` and `max_new_tokens` are the defaults of a later `gate`. `model` is only a record."""

    format: Literal["octavo-gate-1"]
    model: dict[str, Any]
    benchmark: str
    data: str
    template: str
    row_limit: PositiveInt | None
    max_new_tokens: PositiveInt | None
    samples: Annotated[list[SampleRecord], Field(min_length=1)]

    @model_validator(mode="after")
    def _validate_samples(self) -> Self:
        if any(sample.metrics.keys() != self.samples[0].metrics.keys() for sample in self.samples):
            raise ValueError("the samples have different metrics")
        if not any(sample.labelled for sample in self.samples):
            raise ValueError("every sample has labelled=false")
        return self

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate(read_json(path, MAX_DATA_BYTES))
        except ValidationError as error:
            first_error = error.errors()[0]
            location = ".".join(map(str, first_error["loc"])) or "its content"
            raise InputError(f"{path} is not a baseline of `gate`: {location}: {first_error['msg']}") from error

    def write(self, path: Path) -> None:
        """Write JSON with one sample per line, and with the means for a reader of the diff."""
        header = self.model_dump(exclude={"samples"})
        header["means"] = {metric: float(f"{self.compute_mean(metric):.4g}") for metric in self.metric_names}
        header_lines = "".join(f"  {json.dumps(key)}: {json.dumps(value)},\n" for key, value in header.items())
        sample_lines = ",\n".join(f"    {sample.model_dump_json(exclude_defaults=True)}" for sample in self.samples)
        write_text(path, f'{{\n{header_lines}  "samples": [\n{sample_lines}\n  ]\n}}\n')

    @property
    def metric_names(self) -> list[str]:
        return list(self.samples[0].metrics)

    def list_values(self, metric: str) -> list[float]:
        return [sample.metrics[metric] for sample in self.samples]

    def list_weights(self, metric: str) -> list[int]:
        """The KL divergence is a mean over predictions, and a score is a mean over the labelled samples."""
        if metric == KL:
            return [sample.predictions for sample in self.samples]
        return [1 if sample.labelled else 0 for sample in self.samples]

    def compute_mean(self, metric: str) -> float:
        return fmean(self.list_values(metric), self.list_weights(metric))
