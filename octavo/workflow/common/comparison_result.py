"""The result of the `compare` command."""

from octavo.runtime.model import ModelInfo
from octavo.workflow.common.costs import Throughput
from octavo.workflow.common.examples import Example
from octavo.workflow.common.fidelity_statistics import Fidelity


class FloatResult(Throughput):
    bytes: int
    scores: dict[str, float]
    bfloat16: Fidelity | None  # between bfloat16 and float32; None if the second model does not fit in memory


class RecipeResult(Fidelity, Throughput, ModelInfo):
    recipe: str
    bytes: int
    speedup: float  # over the float model
    scores: dict[str, float]
    examples: list[Example]
    warnings: list[str]
    artifact: str


class CompareResult(ModelInfo):
    """The keys of `ModelInfo` describe the float model."""

    results: list[RecipeResult]  # by increasing KL divergence
    float: FloatResult
    timed_tokens: int | None  # set if the timed outputs were cut to this length; `scores` are then empty
    benchmark: str
    samples: int
    data: str
    template: str
    calibration: str
    calibration_template: str
    calibration_notice: str | None
    report: str
