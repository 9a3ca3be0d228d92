"""The description of a model that every result includes."""

from collections.abc import Mapping
from typing import Any, Literal, TypedDict

Kernels = Literal["float", "simulated", "real"]


class Provenance(TypedDict):
    """The origin of a model. A field is None if it does not apply or was not recorded."""

    model: str | None  # a repository id, or a local directory's base name
    revision: str | None
    recipe: str | None
    calibration: str | None
    calibration_template: str | None


class ModelInfo(TypedDict):
    device: str
    qlevel: int | None  # None for a float model
    kernels: Kernels
    compiled: bool
    provenance: Provenance


def select_provenance(record: Mapping[str, Any]) -> Provenance:
    """Select the fields that results report from an artifact's provenance."""
    return Provenance(
        model=record.get("model"),
        revision=record.get("revision"),
        recipe=record.get("recipe"),
        calibration=record.get("calibration"),
        calibration_template=record.get("calibration_template"),
    )
