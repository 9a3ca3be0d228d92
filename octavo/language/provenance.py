"""Lookup of the float checkpoint that an artifact was calibrated from."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from octavo.errors import InputError
from octavo.language.checkpoint import Checkpoint
from octavo.language.hub import REPOSITORY_ID, find_cached_commit
from octavo.language.locations import list_locations


def find_float_checkpoint(provenance: Mapping[str, Any], artifact_name: str) -> Checkpoint:
    """Open the first candidate source whose weights match `provenance`."""
    _require_fingerprint(provenance, artifact_name)
    failures = []
    for source, revision in _list_candidates(provenance, Path(artifact_name)):
        try:
            checkpoint = Checkpoint.open(source, revision=revision)
            _require_matching_weights(checkpoint, provenance)
        except InputError as error:
            failures.append(str(error))
        else:
            return checkpoint
    details = f" ({'; '.join(failures)})" if failures else ""
    raise InputError(
        f"cannot find the float model {provenance.get('model')} that {artifact_name} was calibrated from{details}; "
        "pass it with --against, or move its directory next to the artifact's"
    )


def open_float_checkpoint(source: Any, provenance: Mapping[str, Any], artifact_name: str) -> Checkpoint:
    """Open a repository id, a directory, a transformers model or a `Checkpoint`, and verify it against `provenance`."""
    _require_fingerprint(provenance, artifact_name)
    if isinstance(source, Checkpoint):
        checkpoint = source
    elif isinstance(source, str | os.PathLike):
        checkpoint = Checkpoint.open(source, revision=get_recorded_revision(provenance, source))
    else:
        checkpoint = Checkpoint.from_transformers(source)
    _require_matching_weights(checkpoint, provenance)
    return checkpoint


def _require_fingerprint(provenance: Mapping[str, Any], artifact_name: str) -> None:
    if "weights_hash" not in provenance and "fingerprint" not in provenance:
        raise InputError(f"{artifact_name} was not calibrated by Octavo, so its float weights are unknown")


def _require_matching_weights(checkpoint: Checkpoint, provenance: Mapping[str, Any]) -> None:
    if not checkpoint.matches_provenance(provenance):
        raise InputError(f"{checkpoint.name} does not have the float weights that the artifact was calibrated from")


def get_recorded_revision(provenance: Mapping[str, Any], source: object) -> str | None:
    """Return the recorded commit if `source` names the hub repository in `provenance`."""
    if isinstance(source, str) and source == provenance.get("model") and not Path(source).is_dir():
        return provenance.get("revision")
    return None


def _list_candidates(provenance: Mapping[str, Any], artifact_directory: Path) -> list[tuple[str, str | None]]:
    """List (source, revision) pairs, with the local directories first."""
    name = str(provenance.get("model"))
    directories = [
        *list_locations(str(provenance.get("weights_hash"))),
        Path(name),  # up to 0.3.0, an absolute path
        artifact_directory.resolve().parent / Path(name).name,
    ]
    existing = dict.fromkeys(str(directory.resolve()) for directory in directories if directory.is_dir())
    candidates: list[tuple[str, str | None]] = [(directory, None) for directory in existing]
    revision = provenance.get("revision")
    if not REPOSITORY_ID.fullmatch(name) or Path(name).is_dir():
        return candidates
    if revision is not None or "/" in name:
        return [*candidates, (name, revision)]
    # The name may be a local directory's, so it is never sent to the hub. Old repository ids have no owner either.
    cached_commit = find_cached_commit(name)
    return [*candidates, (name, cached_commit)] if cached_commit else candidates
