"""A model with a benchmark's data: the LoadGen runs that `run`, `loadgen` and `submission` share."""

import functools
import itertools
import logging
import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from octavo.data import DataSource
from octavo.errors import InputError, require_integers, require_positive
from octavo.generators.engine import Engine
from octavo.generators.generator import BatchingConfig
from octavo.generators.search import Decoding
from octavo.mlperf.benchmarks import Benchmark
from octavo.mlperf.loadgen import qps_search
from octavo.mlperf.loadgen.logs import ACCURACY_LOG, ACCURACY_TEXT
from octavo.mlperf.loadgen.settings import MILLISECONDS_PER_SECOND, LoadGenSettings
from octavo.mlperf.loadgen.sharding import gather_responses
from octavo.mlperf.loadgen.sut import run_loadgen
from octavo.mlperf.loadgen.user_conf import UserConfEntry, select_overrides
from octavo.mlperf.metrics.scores import Scores
from octavo.mlperf.tasks.base import Task
from octavo.mlperf.tasks.encoder import EncoderTask
from octavo.runtime.model import Model
from octavo.utils.device import get_device_name
from octavo.utils.hashing import hash_value
from octavo.utils.logging import track_progress
from octavo.utils.output_file import write_text
from octavo.workflow.common.calibration_data import select_task

logger = logging.getLogger(__name__)

# An accuracy run has no latency limit, and LoadGen's default of 1 would only make it slow.
ACCURACY_SERVER_QPS = 1000
MAX_DURATION_SECONDS = 10**7
TEXT_LOG_BYTES = 100_000  # an upper bound for the summary and detail logs of one run
_ACCURACY_ENTRY_OVERHEAD_BYTES = 120
_HEX_DIGITS_PER_BYTE = 2
_LOGITS_PER_ENCODER_TOKEN = 2


@dataclass
class BenchmarkJob:
    """A model and the validated samples that it runs. `decoding` is None for an encoder."""

    model: Model
    task: Task
    decoding: Decoding | None
    batching: BatchingConfig

    @property
    def benchmark(self) -> Benchmark:
        return self.task.benchmark

    @functools.cached_property
    def engine(self) -> Engine:
        return self.model.create_engine(self.task.samples, self.decoding, self.batching)

    @functools.cached_property
    def _input_hashes(self) -> dict[str, str]:
        references = [row.get("output") for row in self.task.rows]
        return {
            "model": hash_value([self.model.fingerprint, self.model.qlevel, self.model.dtype]),
            "data set": hash_value([self.benchmark.name, self.task.samples, references]),
        }

    def get_identity(self, settings: LoadGenSettings, *, is_timed: bool) -> dict[str, object]:
        """Return what determines a run's results, by names that users know.

        An accuracy run may continue on another device or with other batch limits. A timed run may not.
        """
        identity: dict[str, object] = {
            **self._input_hashes,
            "decoding configuration": self.decoding,
            "scenario": settings.scenario,
            "LoadGen configuration": settings.overrides,
        }
        if is_timed:
            identity["device"] = get_device_name(self.model.device)
            identity["batching configuration"] = self.batching
        return identity

    def create_settings(
        self,
        scenario: str,
        *,
        user_conf: Sequence[UserConfEntry] | None = None,
        duration: float | None = None,
        target_qps: float | None = None,
    ) -> LoadGenSettings:
        """Return the settings of a performance run. Options override `user_conf`, which overrides the defaults."""
        settings = LoadGenSettings(self.benchmark, scenario)
        if target_qps is not None and scenario == "SingleStream":
            raise InputError("SingleStream has no target_qps: it issues each query when the previous one completes")
        if user_conf is not None:
            overrides = select_overrides(user_conf, settings.loadgen_model, settings.loadgen_scenario)
            if not overrides:
                logger.warning("user.conf has no setting for %s.%s", settings.loadgen_model, settings.loadgen_scenario)
            settings = settings.with_values(**overrides)
        min_duration = None if duration is None else round(duration * MILLISECONDS_PER_SECOND)
        settings = settings.with_values(min_duration=min_duration, target_qps=target_qps)
        settings = settings.fit_to_samples(self.task.sample_count)
        settings.validate()
        return settings

    def estimate_log_bytes(self, sample_slice: slice = slice(None)) -> int:
        """Return an upper bound for the size of an accuracy run's logs."""
        samples = self.task.samples[sample_slice]
        if self.decoding:
            value_count = len(samples) * self.decoding.max_new_tokens
        elif isinstance(self.task, EncoderTask):
            value_count = sum(math.prod(self.task.get_output_shape(sample)) for sample in samples)
        else:
            value_count = _LOGITS_PER_ENCODER_TOKEN * sum(len(sample.tokens) for sample in samples)
        response_bytes = value_count * np.dtype(self.benchmark.response_dtype).itemsize
        return TEXT_LOG_BYTES + _HEX_DIGITS_PER_BYTE * response_bytes + _ACCURACY_ENTRY_OVERHEAD_BYTES * len(samples)

    def run_accuracy(self, settings: LoadGenSettings, directory: Path, sample_slice: slice = slice(None)) -> None:
        """Replace the content of `directory` with the logs of an accuracy run."""
        samples = self.task.samples[sample_slice]
        settings = replace(settings, is_accuracy=True).with_values(performance_sample_count_override=len(samples))
        if settings.loadgen_scenario == "Server" and "target_qps" not in settings.overrides:
            settings = settings.with_values(target_qps=ACCURACY_SERVER_QPS)
        _clear_directory(directory)
        run_loadgen(self.engine, samples, settings, directory)

    def run_performance(
        self, settings: LoadGenSettings, directory: Path, *, find_peak: bool = False, throughput: float | None = None
    ) -> dict[str, float]:
        """Replace the content of `directory` with the logs of a performance run, and return its user.conf values.

        `throughput` is an estimate in samples per second, which replaces the trial that sets the target.
        """
        _clear_directory(directory)
        samples = self.task.samples
        if find_peak:
            settings, _ = qps_search.find_peak_qps(self.engine, samples, settings, directory)
        else:
            settings, _ = qps_search.measure_performance(
                self.engine, samples, settings, directory, throughput=throughput
            )
        return dict(settings.overrides)

    def generate_responses(self, sample_slice: slice = slice(None)) -> list[bytes]:
        """Return the responses of an Offline accuracy run, without LoadGen."""
        samples = self.task.samples[sample_slice]
        parts: list[list[np.ndarray]] = [[] for _ in samples]
        outputs = self.engine.stream(samples)
        for _ in track_progress(samples, "running"):
            for output in outputs:
                parts[output.key].append(output.values.astype(self.benchmark.response_dtype))
                if output.finished:
                    break
        return [np.concatenate(sample_parts).tobytes() for sample_parts in parts]

    def read_responses(self, directory: Path) -> list[bytes]:
        return gather_responses([directory / ACCURACY_LOG], self.task.sample_count)

    def score_responses(self, responses: Sequence[bytes]) -> Scores:
        return self.task.score(responses, self.benchmark.response_dtype)

    def score_accuracy_run(self, directory: Path) -> Scores:
        """Score the accuracy log in `directory`, and write accuracy.txt there."""
        scores = self.score_responses(self.read_responses(directory))
        write_text(directory / ACCURACY_TEXT, scores.format_accuracy_text())
        return scores

    def list_unavailable_metrics(self) -> list[str]:
        """Describe each gated metric that this machine cannot compute, and how to obtain it."""
        metrics_by_reason: dict[str, list[str]] = {}
        for metric, reason in self.task.get_unavailable_metrics().items():
            if metric in self.benchmark.gated_metrics:
                metrics_by_reason.setdefault(reason, []).append(metric)
        return [f"cannot compute {' and '.join(metrics)}: {reason}" for reason, metrics in metrics_by_reason.items()]


def validate_job_options(
    *, samples: int | None, max_new_tokens: int | None, duration: float | None, target_qps: float | None = None
) -> None:
    """Validate the numeric options before a model is loaded."""
    require_integers(1, samples=samples, max_new_tokens=max_new_tokens)
    require_positive(duration=duration, target_qps=target_qps)
    if duration is not None and duration > MAX_DURATION_SECONDS:
        raise InputError(f"duration must be at most {MAX_DURATION_SECONDS:,} seconds, got {duration}")


def create_benchmark_job(
    model: Model,
    task_class: type[Task],
    *,
    data: DataSource | None,
    columns: Mapping[str, str] | None,
    row_limit: int | None,
    max_new_tokens: int | None,
    batching: BatchingConfig,
    require_references: bool = True,
) -> BenchmarkJob:
    """Read and tokenize `data`, and validate that the model can run every sample."""
    decoding = _create_decoding(model, task_class, max_new_tokens)
    task = task_class.load(
        data,
        model.checkpoint.tokenizer,
        columns=columns,
        row_limit=row_limit,
        vocab_size=model.limits.vocab_size,
        config=model.checkpoint.config,
        require_references=require_references,
    )
    limits = model.limits
    for index, sample in enumerate(task.samples):
        try:
            limits.check(sample.tokens, decoding.max_new_tokens if decoding else 0)
        except InputError as error:
            raise InputError(f"sample {index} of {task.data}: {error}") from error
    return BenchmarkJob(model, task, decoding, batching)


def create_job_for_data(
    model: Model,
    *,
    benchmark: str | None,
    data: DataSource | None,
    columns: Mapping[str, str] | None,
    row_limit: int | None,
    max_new_tokens: int | None,
    batching: BatchingConfig,
    require_references: bool = True,
) -> BenchmarkJob:
    """Create the job of `benchmark`, or of the task that the model and the rows of `data` imply."""
    if isinstance(data, Iterator):
        data = list(itertools.islice(data, row_limit))  # it is read more than once
    return create_benchmark_job(
        model,
        select_task(model, benchmark, data, columns),
        data=data,
        columns=columns,
        row_limit=row_limit,
        max_new_tokens=max_new_tokens,
        batching=batching,
        require_references=require_references,
    )


def _create_decoding(model: Model, task_class: type[Task], max_new_tokens: int | None) -> Decoding | None:
    if task_class.decoding is None:
        return None
    decoding = replace(task_class.decoding, stop_ids=model.checkpoint.stop_ids)
    if max_new_tokens is None:
        return decoding
    if max_new_tokens == 1 and task_class.benchmark.uses_token_latencies:
        raise InputError("max_new_tokens must be at least 2: LoadGen has no token latency for a one-token response")
    return replace(decoding, max_new_tokens=max_new_tokens)


def _clear_directory(directory: Path) -> None:
    """Delete the files of an interrupted attempt."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
