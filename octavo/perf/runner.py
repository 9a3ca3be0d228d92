"""Measures model workloads: Octavo through LoadGen, and then the baselines."""

import gc
import logging
import math
import statistics
import tempfile
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from octavo.generators.engine import Engine
from octavo.mlperf.loadgen import qps_search
from octavo.mlperf.loadgen.logs import DetailLog
from octavo.mlperf.loadgen.settings import LoadGenSettings
from octavo.mlperf.loadgen.sut import run_loadgen
from octavo.ops.step import Sample
from octavo.perf import openvino_baseline, profiler
from octavo.perf.random_model import create_quantized_model
from octavo.perf.results import WorkloadResult
from octavo.perf.roofline import MILLISECONDS_PER_SECOND, compute_roofline_ms
from octavo.perf.transformers_baseline import measure_transformers
from octavo.perf.workloads import (
    DECODE_TOKENS_PER_SECOND,
    TOKENS_PER_SECOND,
    BaselineConfig,
    LogNormalLengths,
    Workload,
)
from octavo.runtime.model import Model

logger = logging.getLogger(__name__)

CALIBRATION_SAMPLE_COUNT = 16
CALIBRATION_LENGTHS = LogNormalLengths(mean=256, sigma=0.3, maximum=512)
TRIAL_DURATION_FRACTION = 0.25  # of a timed run; on a GPU the trial run is profiled
QUERY_COUNT_MARGIN = 1.2  # above LoadGen's own 1.1, so that `min_query_count` decides the count
SERVER_DURATION_FACTOR = 6  # a growing queue takes a longer run to exceed the latency limits
SERVER_LOAD_FRACTION = 0.9  # of the Offline throughput
THROUGHPUT_ESTIMATE_FACTOR = 3  # the Server rate is estimated as for a run this many times longer
NANOSECONDS_PER_SECOND = 1e9
BYTES_PER_GB = 1e9


@dataclass(kw_only=True)
class WorkloadRunner:
    """Measures workloads one after another, reusing the last model and the baselines' results where they apply."""

    device: torch.device
    duration_seconds: float
    repeats: int
    with_baselines: bool
    baseline_dtype: torch.dtype
    _model_cache: dict[str, Model] = field(default_factory=dict, init=False)  # at most one, to save memory
    _baseline_cache: dict[str, dict[str, float]] = field(default_factory=dict, init=False)

    def measure(self, name: str, workload: Workload) -> WorkloadResult:
        result = self._measure_octavo(name, workload, self._get_model(workload))
        if self.with_baselines and workload.baseline is not None:
            cache_key = repr((workload.config, workload.lengths, workload.scenario, workload.baseline))
            if cache_key not in self._baseline_cache:
                self._baseline_cache[cache_key] = self._measure_baselines(workload, workload.baseline)
            result["peers"] = self._baseline_cache[cache_key]
        return result

    def _get_model(self, workload: Workload) -> Model:
        cache_key = repr((workload.config, workload.recipe))
        if cache_key not in self._model_cache:
            self._model_cache.clear()
            _release_gpu_memory()
            samples = replace(workload, lengths=CALIBRATION_LENGTHS).create_samples(CALIBRATION_SAMPLE_COUNT, seed=1)
            model = create_quantized_model(workload.config, workload.recipe, samples, self.device)
            model.release_weights()  # lowering copied the fused weights, and the KV cache needs the originals' memory
            self._model_cache[cache_key] = model
        return self._model_cache[cache_key]

    def _measure_octavo(self, name: str, workload: Workload, model: Model) -> WorkloadResult:
        _release_gpu_memory()
        is_gpu = self.device.type == "cuda"
        samples = workload.create_samples()
        start_time = time.perf_counter()
        engine = model.create_engine(samples, workload.decoding, workload.batching)
        engine.warm_up()
        start_up_seconds = time.perf_counter() - start_time

        settings, trial_settings = self._create_settings(workload, engine, samples)
        kernel_recorder: AbstractContextManager[list[profiler.KernelEvent]] = nullcontext([])
        if is_gpu:
            kernel_recorder = profiler.record_kernels()
        with tempfile.TemporaryDirectory() as log_directory:
            with kernel_recorder as kernel_events:
                trial_log = run_loadgen(engine, samples, trial_settings, Path(log_directory))
            logs = self._run_timed(workload, engine, samples, settings, trial_log, Path(log_directory))
        runs = [_get_throughput(log, workload.unit) for log in logs]
        result: WorkloadResult = {
            "workload": name,
            "unit": workload.unit,
            "octavo": statistics.median(runs),
            "runs": runs,
            "valid": all(log.valid for log in logs),
            "peers": {},
            "loadgen": logs[-1].get_metrics(),
            "least_seconds": settings.min_duration_seconds,
            "start_up_seconds": start_up_seconds,
            **model.describe(),
        }
        if is_gpu:
            result["peak_memory_gb"] = torch.cuda.max_memory_reserved() / BYTES_PER_GB
            result["kernel_shares"] = profiler.compute_time_fractions(kernel_events)
            result["floor_ms"] = compute_roofline_ms(workload, model, samples)
        return result

    def _create_settings(
        self, workload: Workload, engine: Engine, samples: Sequence[Sample]
    ) -> tuple[LoadGenSettings, LoadGenSettings]:
        """Return the settings of the timed runs, and of the shorter trial run that precedes them."""

        def create_with_duration(seconds: float) -> LoadGenSettings:
            settings = LoadGenSettings(workload.benchmark, workload.scenario)
            return settings.with_values(min_duration=seconds * MILLISECONDS_PER_SECOND).fit_to_samples(len(samples))

        settings = create_with_duration(self.duration_seconds)
        trial_settings = create_with_duration(TRIAL_DURATION_FRACTION * self.duration_seconds)
        if workload.scenario == "Server":
            settings = create_with_duration(SERVER_DURATION_FACTOR * self.duration_seconds)
            estimate_seconds = THROUGHPUT_ESTIMATE_FACTOR * settings.min_duration_seconds
            target_qps = SERVER_LOAD_FRACTION * qps_search.measure_throughput(engine, samples, estimate_seconds)
            settings = settings.with_values(target_qps=target_qps)
            trial_settings = trial_settings.with_values(target_qps=target_qps)
        if workload.scenario == "SingleStream" and workload.decoding is not None:
            trial_settings = trial_settings.with_values(min_query_count=1)  # the trial run need not be valid
        trial_target = qps_search.estimate_initial_target(engine, samples, trial_settings)
        return settings, trial_settings.with_values(**trial_target)

    def _run_timed(
        self,
        workload: Workload,
        engine: Engine,
        samples: Sequence[Sample],
        settings: LoadGenSettings,
        previous_log: DetailLog,
        log_directory: Path,
    ) -> list[DetailLog]:
        """Execute the timed runs. Each takes its target rate from the run before it."""
        logs = []
        for _ in range(1 if workload.scenario == "Server" else self.repeats):
            multiple = workload.query_count_multiple
            if multiple is not None:
                expected_count = previous_log.get_metrics()["samples_per_second"] * self.duration_seconds
                query_count = multiple * math.ceil(QUERY_COUNT_MARGIN * expected_count / multiple)
                settings = settings.with_values(min_query_count=query_count)
            _, log = qps_search.measure_performance(engine, samples, settings, log_directory, previous_log=previous_log)
            logs.append(log)
            previous_log = log
        return logs

    def _measure_baselines(self, workload: Workload, baseline: BaselineConfig) -> dict[str, float]:
        _release_gpu_memory()
        is_cpu = self.device.type == "cpu"
        repeats = self.repeats if is_cpu else 1  # only CPU timings are noisy
        results = {"transformers": measure_transformers(workload, baseline, self.device, self.baseline_dtype, repeats)}
        if is_cpu and workload.decoding is None:
            if openvino_baseline.is_installed():
                results["OpenVINO INT8"] = openvino_baseline.measure_openvino(workload, repeats)
            else:
                logger.warning("skipping the OpenVINO baseline; install octavo[cpu-peers] to measure it")
        return results


def _get_throughput(log: DetailLog, unit: str) -> float:
    if unit == DECODE_TOKENS_PER_SECOND:
        return NANOSECONDS_PER_SECOND / log.values["result_time_to_output_token_mean"]
    return log.get_metrics()["tokens_per_second" if unit == TOKENS_PER_SECOND else "samples_per_second"]


def _release_gpu_memory() -> None:
    if torch.cuda.is_initialized():
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
