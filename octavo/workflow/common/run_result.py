"""The result of the `run` command, and the names of its files."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict, cast

from octavo.mlperf.loadgen.logs import read_detail_log
from octavo.mlperf.loadgen.settings import LoadGenSettings
from octavo.mlperf.metrics.scores import Scores
from octavo.mlperf.verdict import NO_SCORE_REASON, Verdict, check_mlperf_targets, compute_verdict
from octavo.runtime.model import ModelInfo
from octavo.utils.output_directory import OutputDirectory
from octavo.workflow.common.benchmark_job import BenchmarkJob
from octavo.workflow.common.costs import Throughput, compute_speedup
from octavo.workflow.common.examples import Example, select_examples
from octavo.workflow.common.fidelity_statistics import Fidelity, SampleFidelity, summarize_fidelity
from octavo.workflow.common.loadgen_result import LoadGenResult, create_performance_result

ARTIFACT_DIRECTORY = "artifact"
FLOAT_DIRECTORY = "float"
QUANTIZED_DIRECTORY = "quantized"
PERFORMANCE_DIRECTORY = "performance"
RESULT_FILE = "result.json"
REPORT_FILE = "report.html"

Metrics = dict[str, float]


class ModelEvaluation(NamedTuple):
    """The outcome of one model's accuracy run."""

    responses: list[bytes]
    scores: Scores
    throughput: Throughput
    size_bytes: int


class RunFidelity(Fidelity):
    bfloat16: Fidelity | None  # between bfloat16 and float32; None if the second model does not fit in memory
    max_kl: float | None


class Size(TypedDict):
    bytes: int
    float_bytes: int
    ratio: float  # of `bytes` to `float_bytes`


class Speed(TypedDict):
    """The throughput of the two accuracy runs, which have the same samples and batch limits."""

    speedup: float
    float: Throughput
    quantized: Throughput


class RunPerformance(LoadGenResult):
    against_float: Speed


class RunResult(Verdict, ModelInfo):
    fidelity: RunFidelity
    size: Size
    examples: list[Example]
    benchmark: str
    samples: int
    data: str
    template: str
    float: Metrics
    quantized: Metrics
    mlperf_targets: dict[str, str] | None
    warnings: list[str]
    performance: RunPerformance
    calibration: dict[str, Any]  # the result of `calibrate`
    calibration_notice: str | None  # set if the calibration data was not chosen by the caller
    report: str


def create_run_result(
    job: BenchmarkJob,
    performance_settings: LoadGenSettings,
    output: OutputDirectory,
    *,
    float_evaluation: ModelEvaluation,
    evaluation: ModelEvaluation,
    fidelities: Sequence[SampleFidelity],
    bfloat16_fidelity: Fidelity | None,
    max_kl: float | None,
    calibration_result: Mapping[str, Any],
    calibration_notice: str | None,
) -> RunResult:
    """Compute the verdict for the quantized model of `job`, whose logs are staged in `output`."""
    problems = job.list_unavailable_metrics()
    for name in (FLOAT_DIRECTORY, QUANTIZED_DIRECTORY):
        log = read_detail_log(output.staging_directory / name)
        problems += [f"the {name} accuracy run is invalid: {problem}" for problem in log.problems]
    float_scores = float_evaluation.scores
    quantized_scores = evaluation.scores
    fidelity = RunFidelity(**summarize_fidelity(fidelities), bfloat16=bfloat16_fidelity, max_kl=max_kl)
    verdict = compute_verdict(job.benchmark, float_scores, quantized_scores, problems=problems)

    performance_log = read_detail_log(output.staging_directory / PERFORMANCE_DIRECTORY)
    speed = Speed(
        speedup=compute_speedup(evaluation.throughput, float_evaluation.throughput),
        float=float_evaluation.throughput,
        quantized=evaluation.throughput,
    )
    performance = {**create_performance_result(job, performance_settings, performance_log), "against_float": speed}
    return RunResult(
        fidelity=fidelity,
        size=Size(
            bytes=evaluation.size_bytes,
            float_bytes=float_evaluation.size_bytes,
            ratio=evaluation.size_bytes / float_evaluation.size_bytes,
        ),
        benchmark=job.benchmark.name,
        samples=job.task.sample_count,
        data=job.task.data,
        template=job.task.template,
        float=float_scores.metrics,
        quantized=quantized_scores.metrics,
        **_apply_kl_limit(verdict, fidelity["kl"], max_kl),
        mlperf_targets=check_mlperf_targets(job.benchmark, quantized_scores.metrics, job.task.sample_count),
        warnings=list(dict.fromkeys([*float_scores.warnings, *quantized_scores.warnings])),
        examples=select_examples(job.task, fidelities, float_scores, quantized_scores),
        performance=cast(RunPerformance, performance),
        calibration={**calibration_result, "artifact": str(output.path / ARTIFACT_DIRECTORY)},
        calibration_notice=calibration_notice,
        **job.model.describe(),
        report=str(output.path / REPORT_FILE),
    )


def _apply_kl_limit(verdict: Verdict, kl: float, max_kl: float | None) -> Verdict:
    """Fail above `max_kl`. Within it, pass only if there is no score whose verdict could differ."""
    if max_kl is None:
        return verdict
    if kl > max_kl:
        reason = f"the KL divergence ({kl:.3g}) exceeds --max-kl ({max_kl:g})"
        return {**verdict, "verdict": "fail", "verdict_reasons": [reason], "samples_needed": None}
    if verdict["verdict_reasons"] == [NO_SCORE_REASON]:
        return {**verdict, "verdict": "pass", "verdict_reasons": []}
    return verdict
