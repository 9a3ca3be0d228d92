"""A per-user index from a weights fingerprint to the local directories that held those weights.

Artifacts are published, so they record no path. This index lets an artifact find its float model on the machine that
calibrated it. An entry is only a hint: callers verify the fingerprint of what they find.
"""

import logging
import os
from pathlib import Path

from octavo.utils.hashing import hash_value

logger = logging.getLogger(__name__)


def record_location(fingerprint: str, model_directory: Path) -> None:
    """Record that `model_directory` holds the weights. A read-only cache directory only logs a warning."""
    target = model_directory.resolve()
    entry = _get_index_directory(fingerprint) / hash_value(str(target))
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.write_bytes(os.fsencode(target))
    except OSError as error:
        logger.warning("cannot record the location of %s, so later commands need --against: %s", target, error)


def list_locations(fingerprint: str) -> list[Path]:
    """List the recorded directories that still exist."""
    entries = sorted(_get_index_directory(fingerprint).glob("*"))
    directories = [Path(os.fsdecode(entry.read_bytes())) for entry in entries]
    return [directory for directory in directories if directory.is_absolute() and directory.is_dir()]


def _get_index_directory(fingerprint: str) -> Path:
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    # The fingerprint comes from a manifest, so it is hashed instead of being trusted as a file name.
    return cache_directory / "octavo" / "models" / hash_value(fingerprint)
