"""The result of one LoadGen run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NotRequired, cast

from octavo.mlperf.loadgen.logs import DetailLog
from octavo.mlperf.loadgen.settings import LoadGenSettings
from octavo.mlperf.metrics.scores import Scores
from octavo.mlperf.rules import list_model_deviations, list_scenario_deviations, list_setting_deviations
from octavo.mlperf.verdict import check_mlperf_targets
from octavo.runtime.model import ModelInfo
from octavo.workflow.common.benchmark_job import BenchmarkJob


class LoadGenResult(ModelInfo):
    """Also has a key for each score of an accuracy run, or each of a performance run's `DetailLog.get_metrics`."""

    benchmark: str
    scenario: str
    valid: bool
    problems: list[str]  # LoadGen's reasons for an invalid run
    samples: int
    data: str
    template: str
    official: bool
    not_official_because: list[str]
    mlperf_targets: NotRequired[dict[str, str] | None]  # accuracy runs only
    warnings: NotRequired[list[str]]  # accuracy runs only
    target_qps: NotRequired[float | None]  # performance runs only


def create_accuracy_result(
    job: BenchmarkJob, settings: LoadGenSettings, logs: Sequence[DetailLog], scores: Scores
) -> LoadGenResult:
    """Return the result of an accuracy run. `logs` has one entry per shard."""
    metrics = {
        **scores.metrics,
        "mlperf_targets": check_mlperf_targets(job.benchmark, scores.metrics, job.task.sample_count),
        "warnings": list(scores.warnings),
    }
    return _create_result(job, replace(settings, is_accuracy=True), logs, metrics)


def create_performance_result(job: BenchmarkJob, settings: LoadGenSettings, log: DetailLog) -> LoadGenResult:
    metrics = {**log.get_metrics(), "target_qps": settings.overrides.get("target_qps")}
    return _create_result(job, settings, [log], metrics)


def _create_result(
    job: BenchmarkJob, settings: LoadGenSettings, logs: Sequence[DetailLog], metrics: Mapping[str, Any]
) -> LoadGenResult:
    is_valid = all(log.valid for log in logs)
    deviations = _list_deviations(job, settings)
    if len(logs) > 1:
        deviations.append(f"the run was split into {len(logs)} shards")
    if not is_valid:
        deviations.append("the run is invalid")
    result = {
        "benchmark": job.benchmark.name,
        "scenario": settings.scenario,
        "valid": is_valid,
        "problems": [problem for log in logs for problem in log.problems],
        **metrics,
        "samples": job.task.sample_count,
        "data": job.task.data,
        "template": job.task.template,
        "official": not deviations,
        "not_official_because": deviations,
        **job.model.describe(),
    }
    return cast(LoadGenResult, result)


def _list_deviations(job: BenchmarkJob, settings: LoadGenSettings) -> list[str]:
    benchmark = job.benchmark
    if not benchmark.is_mlperf:
        return [f"{benchmark.name} is not an MLPerf benchmark"]
    deviations = list_scenario_deviations(benchmark, settings.scenario)
    if job.task.sample_count != benchmark.sample_count:
        deviations.append(f"the data has {job.task.sample_count:,} samples, not {benchmark.sample_count:,}")
    if job.task.template != benchmark.name:
        deviations.append(f"the prompt template is {job.task.template}, not {benchmark.name}")
    if job.decoding and job.task.decoding and job.decoding.max_new_tokens != job.task.decoding.max_new_tokens:
        deviations.append(f"max_new_tokens is {job.decoding.max_new_tokens}, not {job.task.decoding.max_new_tokens}")
    if settings.is_accuracy:
        deviations += job.list_unavailable_metrics()
    return deviations + list_setting_deviations(settings) + list_model_deviations(benchmark, job.model.artifact)
