"""The settings of one LoadGen run."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from octavo.errors import InputError, require_choice
from octavo.mlperf.benchmarks import OFFICIAL_DURATION_SECONDS, Benchmark
from octavo.utils.output_file import write_text

USER_CONF = "user.conf"
AUDIT_CONFIG = "audit.config"
MILLISECONDS_PER_SECOND = 1000
MAX_QUERY_COUNT = 10**8  # LoadGen generates all queries in memory before a run

# Early stopping cannot bound the scenario's latency percentile with fewer queries.
_MIN_QUERY_COUNTS = {"Offline": 1, "Server": 460, "SingleStream": 64}
# Values of `conf_type` in TestSettings.FromConfig. The default, 1, works only once per process.
_BUILT_IN_CONF = 0
_FILE_ONLY_CONF = 2


@dataclass(frozen=True)
class LoadGenSettings:
    """A benchmark and scenario, with changes to LoadGen's built-in settings.

    Attributes:
        overrides: The content of user.conf, by key. Times are in milliseconds.
        audit_overrides: The content of a compliance test's audit.config.
    """

    benchmark: Benchmark
    scenario: str
    is_accuracy: bool = False
    overrides: Mapping[str, float] = field(default_factory=dict)
    audit_overrides: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_choice(f"the scenario for {self.benchmark.name}", self.scenario, self.benchmark.scenarios)

    @property
    def loadgen_scenario(self) -> str:
        return "Server" if self.scenario == "Interactive" else self.scenario

    @property
    def loadgen_model(self) -> str:
        """Interactive is the Server scenario under a model name that has lower latency limits."""
        suffix = "-interactive" if self.scenario == "Interactive" else ""
        return self.benchmark.loadgen_name + suffix

    @property
    def target_key(self) -> str:
        """The key from which LoadGen derives the query rate."""
        return "target_latency" if self.scenario == "SingleStream" else "target_qps"

    @property
    def min_duration_seconds(self) -> float:
        default_milliseconds = OFFICIAL_DURATION_SECONDS * MILLISECONDS_PER_SECOND
        return self.overrides.get("min_duration", default_milliseconds) / MILLISECONDS_PER_SECOND

    def with_values(self, **values: float | None) -> "LoadGenSettings":
        """Return a copy in which the user.conf keys in `values` are overridden, except those that are None."""
        given_values = {key: value for key, value in values.items() if value is not None}
        return replace(self, overrides={**self.overrides, **given_values})

    def fit_to_samples(self, sample_count: int) -> "LoadGenSettings":
        """Lower LoadGen's minimum counts, which assume the full data set and duration, for a smaller run."""
        min_query_count = _MIN_QUERY_COUNTS[self.loadgen_scenario]
        overrides: dict[str, float] = {}
        if self.min_duration_seconds < OFFICIAL_DURATION_SECONDS:
            overrides["min_query_count"] = min_query_count
            overrides["sample_concatenate_permutation"] = 0
        elif sample_count < self.benchmark.sample_count:
            overrides["min_query_count"] = sample_count if self.scenario == "Offline" else min_query_count
        overrides.update(self.overrides)
        # LoadGen reads 0 as "all samples".
        performance_sample_count = overrides.get("performance_sample_count_override") or sample_count
        overrides["performance_sample_count_override"] = min(performance_sample_count, sample_count)
        return replace(self, overrides=overrides)

    def validate(self) -> None:
        """Reject the values on which LoadGen would hang, crash or run out of memory."""
        target = self.overrides.get(self.target_key)
        if target == 0 and self.scenario != "Offline":
            raise InputError(f"{self.target_key} must be greater than 0 in the {self.scenario} scenario")
        query_count = self.overrides.get("min_query_count", 0)
        if target:
            target_qps = MILLISECONDS_PER_SECOND / target if self.scenario == "SingleStream" else target
            query_count = max(query_count, target_qps * self.min_duration_seconds)
        if query_count > MAX_QUERY_COUNT:
            raise InputError(
                f"{self.target_key}, the duration and min_query_count imply {query_count:.3g} queries; "
                f"the limit is {MAX_QUERY_COUNT:,}"
            )

    def write_conf_files(self, directory: Path) -> None:
        """Write user.conf and, for a compliance test, audit.config."""
        user_conf = _format_conf(f"{self.loadgen_model}.{self.loadgen_scenario}", self.overrides)
        write_text(directory / USER_CONF, user_conf)
        if self.audit_overrides:
            write_text(directory / AUDIT_CONFIG, _format_conf("*.*", self.audit_overrides))

    def compute_effective_values(self) -> dict[str, Any]:
        """Return the numeric fields of LoadGen's `TestSettings` after it has read mlperf.conf and user.conf."""
        import mlperf_loadgen

        test_settings = mlperf_loadgen.TestSettings()
        test_settings.FromConfig("", self.loadgen_model, self.loadgen_scenario, _BUILT_IN_CONF)
        with tempfile.TemporaryDirectory() as directory:
            self.write_conf_files(Path(directory))
            path = str(Path(directory, USER_CONF))
            test_settings.FromConfig(path, self.loadgen_model, self.loadgen_scenario, _FILE_ONLY_CONF)
        attributes = {name: getattr(test_settings, name) for name in dir(test_settings) if not name.startswith("_")}
        return {name: value for name, value in attributes.items() if isinstance(value, int | float)}


def _format_conf(prefix: str, values: Mapping[str, float]) -> str:
    lines = []
    for key, value in values.items():
        # LoadGen reads an integer setting only up to an exponent's "e".
        text = str(value) if isinstance(value, int) else np.format_float_positional(value, trim="-")
        lines.append(f"{prefix}.{key} = {text}\n")
    return "".join(lines)
