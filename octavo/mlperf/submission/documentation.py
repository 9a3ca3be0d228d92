"""The files of a submission that describe the model: measurements.json, the READMEs and calibration.md."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from octavo.mlperf.submission.layout import MEASUREMENTS, README
from octavo.mlperf.submission.plan import SubmissionPlan
from octavo.quant.artifact.artifact import Artifact
from octavo.quant.qparams import QParams
from octavo.utils.output_file import write_json, write_text
from octavo.utils.text_io import read_text
from octavo.version import __version__

_CALIBRATION_METHOD = """\
# Calibration

Octavo quantizes after training, from the given weights and the calibration data only. The section of each model
below gives its calibration data, the transformations that were applied, and its recipe.

- Weight quantization: one scale per output channel, group or block, from the range or the least squared error. It is
  symmetric unless the recipe sets `weight_zero_point`. Weights are rounded to nearest, or with GPTQ.
- Activation quantization: dynamic scales per token or block, or a static scale from the calibrated range.
- Attention quantization: keys and values have static scales, or dynamic scales per token and head. Queries and keys
  may be rescaled and rotated together.
- Smoothing: a linear layer's input is divided by a per-channel vector, and its weight is multiplied by that vector.
- Hadamard rotation: a linear layer's input and its weight are multiplied by the same block Hadamard matrix.
- Residual rotation: an orthogonal rotation of the residual stream is folded into the weights.
- Retraining: fine-tuning with straight-through rounding, to match the float model's predictions.
"""


@dataclass(frozen=True, kw_only=True)
class SubmittedModel:
    """The model as it ran.

    Attributes:
        info: The result of `Model.describe`.
        artifact: None for a float model.
        dtype: The name of the float dtype.
    """

    info: Mapping[str, Any]
    artifact: Artifact | None
    dtype: str
    fingerprint: str

    @property
    def is_retrained(self) -> bool:
        return self.artifact is not None and self.artifact.retrained

    def create_measurements(self) -> dict[str, str]:
        """Return the content of measurements.json."""
        qparams = self.artifact.qparams if self.artifact else QParams()
        # qlevel 1 applies the equivalent transformations, and quantizes nothing.
        is_quantized = self.artifact is not None and self.info["qlevel"] > 1
        weight_formats = sorted({scheme.format for scheme in qparams.linears.values()}) if is_quantized else []
        transformations = _list_quantization_steps(qparams) if is_quantized else []
        transformations += _list_equivalent_transformations(qparams)
        return {
            "input_data_types": "int32",
            "weight_data_types": ", ".join(weight_formats) or self.dtype,
            "weight_transformations": ", ".join(transformations) or "none",
            "retraining": "Yes" if self.is_retrained else "No",
            "starting_weights_filename": self.info["provenance"]["model"] or "unknown",
        }


def write_scenario_documentation(
    directory: Path, title: str, model: SubmittedModel, run_details: Mapping[str, Any]
) -> None:
    """Write measurements.json and README.md of one scenario."""
    write_json(directory / MEASUREMENTS, model.create_measurements())
    details = {
        **run_details,
        **model.info,
        "dtype": model.dtype,
        "retrained": model.is_retrained,
        "model_fingerprint": model.fingerprint,
        "recipe": model.artifact.recipe if model.artifact else None,
    }
    write_text(directory / README, f"# {title}\n\nWritten by `octavo submission`.\n\n{_format_yaml(details)}")


def update_submitter_documentation(plan: SubmissionPlan, model: SubmittedModel) -> None:
    """Add the source README and the model's section of calibration.md, keeping all existing text."""
    _append_once(
        plan.submitter_directory / "src" / plan.submission_name / README,
        header=f"# {plan.submission_name}\n",
        section=f"The implementation is Octavo {__version__}.\n",
    )
    provenance = model.artifact.public_provenance if model.artifact else {}
    details = {
        **model.info["provenance"],
        "calibration_samples": provenance.get("samples"),
        "calibration_tokens": provenance.get("tokens"),
        **model.create_measurements(),
        "recipe_settings": model.artifact.recipe if model.artifact else None,
    }
    _append_once(
        plan.submitter_directory / "documentation" / "calibration.md",
        header=_CALIBRATION_METHOD,
        section=f"## {plan.submission_name}, model {model.fingerprint}\n\n{_format_yaml(details)}",
    )


def _list_quantization_steps(qparams: QParams) -> list[str]:
    schemes = qparams.linears.values()
    is_applied = {
        "weight quantization": bool(schemes),
        "GPTQ": any(scheme.rounding == "gptq" for scheme in schemes),
        "activation quantization": any(not scheme.weight_only for scheme in schemes),
        "attention quantization": bool(qparams.attentions),
    }
    return [name for name in is_applied if is_applied[name]]


def _list_equivalent_transformations(qparams: QParams) -> list[str]:
    schemes = qparams.linears.values()
    is_applied = {
        "smoothing": any(scheme.smoothing for scheme in schemes),
        "Hadamard rotation": any(scheme.hadamard for scheme in schemes),
        "residual rotation": qparams.rotation,
    }
    return [name for name in is_applied if is_applied[name]]


def _format_yaml(content: Mapping[str, Any]) -> str:
    return f"```yaml\n{yaml.safe_dump(dict(content), sort_keys=False, allow_unicode=True)}```\n"


def _append_once(path: Path, *, header: str, section: str) -> None:
    """Append `section` unless the file has its first line. A new file starts with `header`."""
    text = read_text(path) if path.exists() else header
    if section.splitlines()[0] not in text:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, f"{text}\n{section}")
