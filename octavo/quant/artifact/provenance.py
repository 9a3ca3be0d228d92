"""Removing local paths from an artifact's provenance before it is published."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any


def remove_local_paths(provenance: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `provenance` in which each local path is replaced by its last component.

    Releases up to 0.3.0 stored a local model's absolute path, and data paths as the user typed them.
    """
    public_provenance = dict(provenance)
    model = provenance.get("model")
    # A hub name has a slash too, but is never absolute.
    if isinstance(model, str) and PurePath(model).is_absolute():
        public_provenance["model"] = PurePath(model).name
    # Later releases record `weights_hash` and only public data labels, in which a slash follows a hub dataset's owner.
    if "weights_hash" in provenance:
        return public_provenance
    if isinstance(provenance.get("calibration"), str):
        public_provenance["calibration"] = PurePath(provenance["calibration"]).name
    recovery = provenance.get("retrained")
    if isinstance(recovery, dict) and isinstance(recovery.get("data"), str):
        public_provenance["retrained"] = recovery | {"data": PurePath(recovery["data"]).name}
    return public_provenance
