"""Reading user.conf: lines of `model.scenario.key = number` that override LoadGen's built-in settings."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from octavo.errors import InputError
from octavo.utils.text_io import read_text

logger = logging.getLogger(__name__)

# The keys that LoadGen reads from user.conf.
KEYS = (
    "accuracy_log_rng_seed",
    "accuracy_log_sampling_target",
    "coalesce_queries",
    "infer_token_latencies",
    "max_async_queries",
    "max_duration",
    "max_query_count",
    "min_duration",
    "min_query_count",
    "performance_issue_same",
    "performance_issue_same_index",
    "performance_issue_unique",
    "performance_sample_count_override",
    "print_timestamps",
    "sample_concatenate_permutation",
    "samples_per_query",
    "target_latency",
    "target_latency_percentile",
    "target_qps",
    "token_latency_scaling_factor",
    "tpot_latency",
    "ttft_latency",
    "use_token_latencies",
)
# LoadGen reads these keys too, but a command-line option decides their values.
_OPTIONS_BY_KEY = {"mode": "--mode", "accuracy_sample_count_override": "--samples"}
_SCENARIOS = ("*", "offline", "server", "singlestream", "multistream")

MAX_LINE_LENGTH = 200  # excluding a comment
MAX_VALUE = 2**64 - 1
_ASSIGNMENT = re.compile(r"""([^\s=]+)\s*(?:=\s*["']?(.*?)["']?)?""")
_NUMBER = re.compile(r"[+-]?(0x[0-9a-f]+|(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|nan)")


class UserConfEntry(NamedTuple):
    model: str
    scenario: str
    key: str
    value: float
    location: str


def read_user_conf(path: Path) -> list[UserConfEntry]:
    """Parse `path` into lower-case entries. A line that LoadGen would ignore is skipped with a warning."""
    entries = []
    for line_number, text in enumerate(read_text(path).split("\n"), start=1):
        line = text.partition("#")[0].strip().lower()
        entry = _parse_line(line, location=f"line {line_number} of {path}") if line else None
        if entry is not None:
            entries.append(entry)
    return entries


def select_overrides(entries: Sequence[UserConfEntry], model: str, scenario: str) -> dict[str, float]:
    """Return the values that apply to LoadGen's `model` and `scenario`, with LoadGen's order of precedence."""
    model_names = (model, model.replace("_", "."))
    selected = [
        entry for entry in entries if entry.model in ("*", *model_names) and entry.scenario in ("*", scenario.lower())
    ]
    selected.sort(key=lambda entry: (entry.scenario != "*", entry.model != "*"))
    for entry in selected:
        if not 0 <= entry.value <= MAX_VALUE:
            raise InputError(f"{entry.location}: {entry.key} must be from 0 to {MAX_VALUE}, got {entry.value}")
    return {entry.key: entry.value for entry in selected}


def _parse_line(line: str, location: str) -> UserConfEntry | None:
    match = _ASSIGNMENT.fullmatch(line) if len(line) <= MAX_LINE_LENGTH else None
    if match is None or (match[2] and not _NUMBER.fullmatch(match[2])):
        raise InputError(f"{location} is not `model.scenario.key = number`: {line[:MAX_LINE_LENGTH]!r}")
    name, value = match.groups()
    name_parts = name.rsplit(".", maxsplit=2)
    if len(name_parts) != 3 or not value:
        logger.warning("%s is ignored: %r is not `model.scenario.key = number`", location, line)
        return None

    model, scenario, key = name_parts
    if scenario not in _SCENARIOS:
        logger.warning("%s is ignored: LoadGen has no scenario %r", location, scenario)
    elif key in _OPTIONS_BY_KEY:
        logger.warning("%s is ignored: use %s instead of the key %r", location, _OPTIONS_BY_KEY[key], key)
    elif key not in KEYS:
        logger.warning("%s is ignored: LoadGen does not read the key %r from user.conf", location, key)
    else:
        return UserConfEntry(model, scenario, key, _parse_number(value), location)
    return None


def _parse_number(text: str) -> float:
    """Integers stay integers, because a 64-bit seed has no exact float."""
    if "x" in text:
        return int(text, base=16)
    return int(text) if text.isdecimal() else float(text)
