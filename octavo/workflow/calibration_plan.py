"""The calibration of `run` and `compare`, whose data is validated before any compute."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

from octavo.data import SAMPLE, DataSource
from octavo.errors import InputError
from octavo.quant.recipe import Recipe
from octavo.runtime.model import Model
from octavo.runtime.quantize import RecipeSource, create_calibrator
from octavo.utils.text_io import PathLike
from octavo.workflow.calibrate import CalibrateResult, calibrate
from octavo.workflow.common.calibration_data import load_calibration_samples

logger = logging.getLogger(__name__)


class CalibrationPlan:
    """The options of `calibrate`, and the samples that they select.

    Attributes:
        notice: Describes the calibration data if the caller did not choose it.
    """

    def __init__(
        self,
        float_model: Model,
        calibration: DataSource | None,
        *,
        has_evaluation_data: bool,
        benchmark: str | None,
        columns: Mapping[str, str] | None,
        ids: PathLike | None,
        count: int | None,
        max_length: int,
    ) -> None:
        # Calibrating on the evaluation data would bias the comparison. Ids refer to the benchmark's own data.
        uses_bundled_sample = calibration is None and ids is None and has_evaluation_data
        source = SAMPLE if uses_bundled_sample else calibration
        self._source = list(source) if isinstance(source, Iterator) else source  # it is read more than once
        self._benchmark = benchmark
        self._columns = columns
        self._ids = ids
        self._count = count
        self._max_length = max_length
        self.sample_set = load_calibration_samples(
            float_model, self._source, benchmark=benchmark, columns=columns, ids=ids, count=count, max_length=max_length
        )
        self.notice = None
        if calibration is None:
            origin = "Octavo's bundled, model-written passages" if uses_bundled_sample else self.sample_set.data
            self.notice = (
                f"no --calibration was given, so the calibration data is {len(self.sample_set.samples)} samples of "
                f"{origin}; pass --calibration with data that resembles your workload"
            )
            logger.warning("%s", self.notice)

    def validate_recipe(self, float_model: Model, recipe: Recipe) -> None:
        """Raise `InputError` if `recipe` does not apply to the model's layers."""
        create_calibrator(float_model, recipe, self.sample_set.samples)

    def write_artifact(self, float_model: Model, recipe: RecipeSource, directory: Path) -> CalibrateResult:
        return calibrate(
            float_model,
            directory,
            recipe=recipe,
            calibration=self._source,
            calibration_samples=self._count,
            calibration_ids=self._ids,
            max_length=self._max_length,
            benchmark=self._benchmark,
            columns=self._columns,
            overwrite=True,  # an earlier attempt may have committed the artifact without recording the stage
        )


def require_float_model(model: Model) -> None:
    if model.is_quantized:
        raise InputError(
            f"{model.checkpoint.name} is already an artifact; pass its float model, or use `loadgen` or `gate`"
        )
