"""The `inspect` command: an artifact's formats, sizes and per-layer sensitivity, with an HTML report."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from octavo import defaults
from octavo.data import DataSource
from octavo.errors import InputError, require_integers
from octavo.language.checkpoint import Checkpoint
from octavo.runtime.loader import load
from octavo.runtime.model import Model, ModelInfo
from octavo.utils.output_file import validate_output_file, write_side_output, write_text
from octavo.utils.text_io import PathLike
from octavo.workflow.common.calibration_data import load_held_out_samples
from octavo.workflow.common.html_report import render_report
from octavo.workflow.common.inspection import (
    Inspection,
    create_sensitivity_analyzer,
    measure_artifact,
    summarize_artifact,
)

logger = logging.getLogger(__name__)


class InspectResult(Inspection, ModelInfo):
    data: str | None  # None, like `template`, if errors were not measured
    template: str | None
    report: str | None  # None if the report could not be written at the default path


def inspect(
    artifact: Any,
    *,
    against: Any = None,
    data: DataSource | None = None,
    samples: int = defaults.HELD_OUT_SAMPLES,
    columns: Mapping[str, str] | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    device: str | torch.device | None = None,
    dtype: str | None = None,
    qlevel: int | None = None,
    kv_format: str | None = None,
    tokenizer: Any = None,
    compile: bool | None = None,
    revision: str | None = None,
) -> InspectResult:
    """Report each layer's format, size and quantization error, measured on the first `samples` samples of `data`.

    Args:
        against: the float model. The default is the one that the artifact was calibrated from; if that is not found
            and `data` is not given, only formats and sizes are reported.
        out: the HTML report. The default is the artifact's directory name with the suffix `.html`.
    """
    require_integers(1, samples=samples)
    validate_output_file(out, overwrite=overwrite)
    model = load(
        artifact,
        device=device,
        dtype=dtype,
        qlevel=qlevel,
        kv_format=kv_format,
        tokenizer=tokenizer,
        compile=compile,
        revision=revision,
    )
    stored = model.require_artifact()
    held_out = load_held_out_samples(model, data, columns=columns, count=samples)
    if against is None and data is None:
        float_checkpoint = _find_float_checkpoint(model)
    else:
        float_checkpoint = model.load_float_checkpoint(against)
    if float_checkpoint is None:
        inspection = summarize_artifact(stored)
    else:
        inspection = measure_artifact(model, create_sensitivity_analyzer(model, float_checkpoint), held_out.samples)
    result: InspectResult = {
        **inspection,
        **model.describe(uses_engine=False),
        "data": None if float_checkpoint is None else held_out.data,
        "template": None if float_checkpoint is None else held_out.template,
        "report": None,
    }
    artifact_directory = Path(model.checkpoint.name).resolve()
    html = render_report(artifact_directory.name, result)
    if out is None:
        result["report"] = write_side_output(Path(f"{artifact_directory}.html"), html, overwrite=overwrite)
    else:
        write_text(Path(out), html)
        result["report"] = str(out)
    return result


def _find_float_checkpoint(model: Model) -> Checkpoint | None:
    """Return the float model that `model` was calibrated from, or log a warning and return None."""
    try:
        return model.load_float_checkpoint()
    except InputError as error:
        logger.warning("quantization errors are not measured: %s", error)
        return None
