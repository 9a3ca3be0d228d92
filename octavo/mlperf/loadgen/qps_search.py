"""Searching for the target QPS, or SingleStream's target latency, that makes a performance run valid."""

import logging
import math
import random
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from octavo.generators.engine import Engine
from octavo.mlperf.loadgen.logs import DetailLog
from octavo.mlperf.loadgen.settings import MILLISECONDS_PER_SECOND, LoadGenSettings
from octavo.mlperf.loadgen.sut import run_loadgen
from octavo.ops.step import Sample

logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 4
PEAK_QPS_TOLERANCE = 1.05

# Offline's target must exceed the throughput, or the run ends before its minimum duration.
_OFFLINE_MARGIN_OVER_ESTIMATE = 1.2
_OFFLINE_MARGIN_OVER_INVALID_RUN = 1.1
_MARGIN_OVER_PREVIOUS_RUN = 1.05
_SERVER_LOAD_FRACTION = 0.5
# LoadGen generates SingleStream's queries from the target latency, and runs out of them if it is too high.
_SINGLE_STREAM_LATENCY_FRACTION = 0.5
_LATENCY_TRIAL_COUNT = 5

_INITIAL_BATCH_SIZE = 8
_MAX_BATCH_GROWTH = 16
_TRIAL_DURATION_MARGIN = 1.5
_PREFERRED_TRIAL_SECONDS = 3
_MIN_TRIAL_FRACTION = 1 / 40  # of the run's duration
_MAX_TRIAL_FRACTION = 1 / 4


def measure_performance(
    engine: Engine,
    samples: Sequence[Sample],
    settings: LoadGenSettings,
    directory: Path,
    previous_log: DetailLog | None = None,
    throughput: float | None = None,
) -> tuple[LoadGenSettings, DetailLog]:
    """Run a performance test, and return the settings and the log of its last attempt.

    If `settings` has no target, it is estimated from `previous_log`, from `throughput` (samples per second) or from
    a short trial, and corrected after an invalid run.
    """
    key = settings.target_key
    if key in settings.overrides:
        return settings, run_loadgen(engine, samples, settings, directory)
    if previous_log is None:
        target = estimate_initial_target(engine, samples, settings, throughput)[key]
    else:
        target = _estimate_target_from_log(previous_log, settings)

    log = run_loadgen(engine, samples, settings.with_values(**{key: target}), directory)
    for _ in range(MAX_ATTEMPTS - 1):
        # Only SingleStream logs a wrong target as an error; no target corrects any other error.
        if log.valid or (log.errors and settings.scenario != "SingleStream"):
            break
        if settings.scenario == "Offline":
            target = _OFFLINE_MARGIN_OVER_INVALID_RUN * log.get_metrics()["samples_per_second"]
        else:
            target /= 2
        logger.info("the run was invalid; retrying with %s = %.4g", key, target)
        log = run_loadgen(engine, samples, settings.with_values(**{key: target}), directory)
    return settings.with_values(**{key: target}), log


def find_peak_qps(
    engine: Engine, samples: Sequence[Sample], settings: LoadGenSettings, directory: Path
) -> tuple[LoadGenSettings, DetailLog]:
    """Bisect for the highest valid Server QPS, and leave the logs of that run in `directory`."""
    best_settings, best_log = measure_performance(engine, samples, settings, directory)
    initial_qps = best_settings.overrides["target_qps"]
    valid_qps = initial_qps if best_log.valid else 0.0
    invalid_qps = math.inf if best_log.valid else initial_qps
    min_qps = initial_qps / 2**MAX_ATTEMPTS

    while invalid_qps > max(valid_qps * PEAK_QPS_TOLERANCE, min_qps):
        target_qps = 2 * valid_qps if math.isinf(invalid_qps) else (valid_qps + invalid_qps) / 2
        trial_settings = settings.with_values(target_qps=target_qps)
        with tempfile.TemporaryDirectory(dir=directory) as trial_directory:
            log = run_loadgen(engine, samples, trial_settings, Path(trial_directory))
            logger.info("target_qps = %.4g: %s", target_qps, "valid" if log.valid else "invalid")
            if not log.valid:
                invalid_qps = target_qps
                continue
            for path in Path(trial_directory).iterdir():
                path.replace(directory / path.name)
        valid_qps = target_qps
        best_settings = trial_settings
        best_log = log
    return best_settings, best_log


def estimate_initial_target(
    engine: Engine, samples: Sequence[Sample], settings: LoadGenSettings, throughput: float | None = None
) -> dict[str, float]:
    """Return the scenario's target as a user.conf override: that of `settings`, `throughput` or a short trial."""
    key = settings.target_key
    if key in settings.overrides:
        return {key: settings.overrides[key]}
    if settings.scenario == "SingleStream":
        trial_samples = _draw_samples(samples, _LATENCY_TRIAL_COUNT)
        min_seconds = min(_measure_seconds(engine, [sample]) for sample in trial_samples)
        return {key: _SINGLE_STREAM_LATENCY_FRACTION * min_seconds * MILLISECONDS_PER_SECOND}
    throughput = throughput or measure_throughput(engine, samples, settings.min_duration_seconds)
    factor = _OFFLINE_MARGIN_OVER_ESTIMATE if settings.scenario == "Offline" else _SERVER_LOAD_FRACTION
    return {key: factor * throughput}


def measure_throughput(engine: Engine, samples: Sequence[Sample], run_seconds: float) -> float:
    """Return samples per second, from growing batches until one lasts long enough to predict a run of `run_seconds`."""
    trial_seconds = min(_PREFERRED_TRIAL_SECONDS, _MAX_TRIAL_FRACTION * run_seconds)
    trial_seconds = max(trial_seconds, _MIN_TRIAL_FRACTION * run_seconds)
    batch_size = _INITIAL_BATCH_SIZE
    while True:
        seconds = _measure_seconds(engine, _draw_samples(samples, batch_size))
        if seconds >= trial_seconds:
            return batch_size / seconds
        growth = min(_MAX_BATCH_GROWTH, _TRIAL_DURATION_MARGIN * trial_seconds / seconds)
        batch_size = math.ceil(batch_size * growth)


def _estimate_target_from_log(log: DetailLog, settings: LoadGenSettings) -> float:
    throughput = log.get_metrics()["samples_per_second"]
    if settings.scenario == "SingleStream":
        return _SINGLE_STREAM_LATENCY_FRACTION * MILLISECONDS_PER_SECOND / throughput
    return _MARGIN_OVER_PREVIOUS_RUN * throughput


def _draw_samples(samples: Sequence[Sample], count: int) -> list[Sample]:
    return random.Random(0).choices(samples, k=count)


def _measure_seconds(engine: Engine, samples: Sequence[Sample]) -> float:
    engine.warm_up()
    start_time = time.perf_counter()
    for _ in engine.stream(samples):
        pass
    return time.perf_counter() - start_time
