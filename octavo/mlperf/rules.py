"""Deviations from the rules of MLPerf's closed division."""

import math
from pathlib import PurePath

from octavo.mlperf.benchmarks import OFFICIAL_DURATION_SECONDS, ROUND, Benchmark
from octavo.mlperf.loadgen.settings import LoadGenSettings
from octavo.quant.artifact.artifact import Artifact

# Fields of LoadGen's TestSettings. Each field that is not listed here must keep its built-in value.
_TUNABLE_FIELDS = (
    "offline_expected_qps",
    "server_target_qps",
    "server_coalesce_queries",
    "single_stream_expected_latency_ns",
    "print_timestamps",
)
_LOWER_BOUND_FIELDS = ("min_duration_ms", "min_query_count", "performance_sample_count_override")
_PERFORMANCE_ONLY_FIELDS = ("min_duration_ms", "min_query_count")


def list_setting_deviations(settings: LoadGenSettings) -> list[str]:
    """Compare every effective LoadGen setting with its built-in value, which is the rule."""
    required_values = LoadGenSettings(settings.benchmark, settings.scenario).compute_effective_values()
    deviations = []
    for name, value in settings.compute_effective_values().items():
        required_value = required_values[name]
        if name in _TUNABLE_FIELDS or (settings.is_accuracy and name in _PERFORMANCE_ONLY_FIELDS):
            continue
        if math.isclose(value, required_value) or (name in _LOWER_BOUND_FIELDS and value > required_value):
            continue
        if name == "min_duration_ms":
            deviations.append(
                f"min_duration is {settings.min_duration_seconds:g} s, not {OFFICIAL_DURATION_SECONDS} s or more"
            )
        else:
            qualifier = " or more" if name in _LOWER_BOUND_FIELDS else ""
            deviations.append(f"{name} is {value:.15g}, not {required_value:.15g}{qualifier}")
    return deviations


def list_scenario_deviations(benchmark: Benchmark, scenario: str) -> list[str]:
    """Report a benchmark or scenario that the targeted round lacks."""
    if benchmark.system_type is None:
        return [f"MLPerf {ROUND} has no {benchmark.name} benchmark; its last round was {benchmark.last_round}"]
    if scenario not in benchmark.round_scenarios:
        return [f"MLPerf {ROUND} has no {scenario} scenario for {benchmark.name}"]
    return []


def list_model_deviations(benchmark: Benchmark, artifact: Artifact | None) -> list[str]:
    """Report retraining, and calibration on other data than MLPerf's. `artifact` is None for a float model."""
    if artifact is None:
        return []
    deviations = []
    if artifact.retrained:
        deviations.append("the model was retrained, which MLPerf's closed division forbids")
    calibration = artifact.public_provenance.get("calibration")
    has_mlperf_list = artifact.provenance.get("calibration_ids_hash") in benchmark.calibration_list_hashes
    has_mlperf_file = calibration is not None and PurePath(calibration).name == benchmark.calibration_file_name
    if not has_mlperf_list and not has_mlperf_file:
        deviations.append(
            f"the model was calibrated on {calibration or 'unknown data'}, not on MLPerf's calibration set"
        )
    return deviations
