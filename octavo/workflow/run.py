"""The `run` command: calibrate a model, and compare its fidelity, accuracy, size and speed with float."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any

import torch

from octavo import defaults
from octavo.data import DataSource
from octavo.errors import require_choice, require_integers, require_positive
from octavo.generators.generator import BatchingConfig
from octavo.mlperf.loadgen.settings import LoadGenSettings
from octavo.ops.step import Sample
from octavo.quant.lowering.levels import LEVELS
from octavo.quant.qparams import KV_FORMATS
from octavo.runtime.loader import load
from octavo.runtime.model import Model
from octavo.runtime.quantize import load_recipe
from octavo.utils.output_directory import OutputDirectory, open_output_directory, validate_output_directory
from octavo.utils.output_file import write_json, write_text
from octavo.utils.text_io import PathLike
from octavo.workflow.calibration_plan import CalibrationPlan, require_float_model
from octavo.workflow.common.benchmark_job import (
    TEXT_LOG_BYTES,
    BenchmarkJob,
    create_job_for_data,
    validate_job_options,
)
from octavo.workflow.common.costs import compute_throughput, count_model_bytes, time_engine_call
from octavo.workflow.common.fidelity import FloatReference
from octavo.workflow.common.fidelity_statistics import SampleFidelity
from octavo.workflow.common.html_report import render_report
from octavo.workflow.common.inspection import Inspection, create_sensitivity_analyzer, measure_layers
from octavo.workflow.common.run_result import (
    ARTIFACT_DIRECTORY,
    FLOAT_DIRECTORY,
    PERFORMANCE_DIRECTORY,
    QUANTIZED_DIRECTORY,
    REPORT_FILE,
    RESULT_FILE,
    ModelEvaluation,
    RunResult,
    create_run_result,
)

logger = logging.getLogger(__name__)

INSPECTED_SAMPLE_COUNT = 4
INSPECTED_DECODER_TOKENS = 64
INSPECTED_ENCODER_TOKENS = 128
MIN_SAMPLES_FOR_THROUGHPUT = 8  # a smaller accuracy run underestimates the throughput of a full batch
STAGES = {
    "calibration": "calibrating",
    "inspection": "measuring layer sensitivity",
    "float accuracy": "running the float model",
    "bfloat16 fidelity": "measuring the fidelity of bfloat16",
    "quantized accuracy": "running the quantized model",
    "fidelity": "measuring the fidelity of the quantized model",
    "performance": "timing the quantized model",
}
_LOG_DIRECTORIES = (FLOAT_DIRECTORY, QUANTIZED_DIRECTORY, PERFORMANCE_DIRECTORY)
_OUTPUT_PATTERNS = (
    RESULT_FILE,
    REPORT_FILE,
    f"{ARTIFACT_DIRECTORY}/*.json",
    f"{ARTIFACT_DIRECTORY}/*.safetensors",
    *(f"{name}/mlperf_log_*" for name in _LOG_DIRECTORIES),
)


def run(
    model: Any,
    out: PathLike,
    *,
    data: DataSource | None = None,
    samples: int | None = None,
    benchmark: str | None = None,
    columns: Mapping[str, str] | None = None,
    recipe: PathLike | dict[str, Any] = defaults.RECIPE,
    calibration: DataSource | None = None,
    calibration_samples: int | None = None,
    calibration_ids: PathLike | None = None,
    max_length: int = defaults.CALIBRATION_MAX_LENGTH,
    max_kl: float | None = None,
    duration: float = defaults.RUN_DURATION_SECONDS,
    max_new_tokens: int | None = None,
    cache: str = defaults.CACHE,
    cache_tokens: int | None = None,
    sequences: int | None = None,
    step_tokens: int | None = None,
    device: str | torch.device | None = None,
    dtype: str | None = None,
    qlevel: int | None = None,
    kv_format: str | None = None,
    compile: bool | None = None,
    tokenizer: Any = None,
    revision: str | None = None,
    overwrite: bool = False,
) -> RunResult:
    """Write an artifact, the logs of three LoadGen runs, result.json and report.html to `out`.

    The verdict is fail if the KL divergence from the float model exceeds `max_kl`. `qlevel`, `kv_format` and `compile`
    apply to the quantized model. Repeating an interrupted call resumes it.
    """
    validate_output_directory(out, overwrite=overwrite)
    validate_job_options(samples=samples, max_new_tokens=max_new_tokens, duration=duration)
    require_integers(1, calibration_samples=calibration_samples, max_length=max_length)
    require_positive(max_kl=max_kl)
    if qlevel is not None:
        require_choice("qlevel", qlevel, LEVELS)
    if kv_format is not None:
        require_choice("kv_format", kv_format, KV_FORMATS)
    batching = BatchingConfig(cache=cache, cache_tokens=cache_tokens, sequences=sequences, step_tokens=step_tokens)

    float_model = load(model, device=device, dtype=dtype, tokenizer=tokenizer, revision=revision)
    require_float_model(float_model)
    parsed_recipe = load_recipe(float_model.checkpoint.architecture, recipe)
    job = create_job_for_data(
        float_model,
        benchmark=benchmark,
        data=data,
        columns=columns,
        row_limit=samples,
        max_new_tokens=max_new_tokens,
        batching=batching,
    )
    settings = job.create_settings("Offline", duration=duration)
    for reason in job.list_unavailable_metrics():
        logger.warning("the verdict cannot be pass: %s", reason)

    calibration_plan = CalibrationPlan(
        float_model,
        calibration,
        has_evaluation_data=data is not None,
        benchmark=benchmark,
        columns=columns,
        ids=calibration_ids,
        count=calibration_samples,
        max_length=max_length,
    )

    identity = {
        **job.get_identity(settings, is_timed=True),
        "recipe": asdict(parsed_recipe),
        "calibration data": calibration_plan.sample_set,
        "qlevel, KV format or compile setting": [qlevel, kv_format, compile],
    }
    with open_output_directory(
        out, job=identity, overwrite=overwrite, manifest=RESULT_FILE, output_patterns=_OUTPUT_PATTERNS
    ) as output:
        directory = output.staging_directory
        log_bytes = 2 * job.estimate_log_bytes() + TEXT_LOG_BYTES
        output.require_free_space(log_bytes)
        calibration_result = _run_stage(
            output,
            "calibration",
            lambda: calibration_plan.write_artifact(job.model, recipe, directory / ARTIFACT_DIRECTORY),
        )
        quantized_model = load(
            directory / ARTIFACT_DIRECTORY,
            device=float_model.device,
            dtype=float_model.dtype,
            qlevel=qlevel,
            kv_format=kv_format,
            compile=compile,
        )
        output.require_free_space(quantized_model.require_artifact().nbytes + log_bytes)
        inspection = _run_stage(output, "inspection", lambda: _inspect_artifact(quantized_model, job))
        # The copy of the job owns the engine, so the KV cache is freed before the next stage.
        float_evaluation = _evaluate_model(replace(job), settings, output, FLOAT_DIRECTORY)
        reference = FloatReference(job, float_evaluation.responses)
        bfloat16_fidelity = _run_stage(output, "bfloat16 fidelity", lambda: reference.measure_bfloat16(job))

        # Free the float model's device memory before the quantized model allocates its own.
        del float_model
        job = replace(job, model=quantized_model)
        evaluation = _evaluate_model(job, settings, output, QUANTIZED_DIRECTORY)
        fidelities = _run_stage(output, "fidelity", lambda: reference.measure(job, evaluation.responses))
        has_full_batch = job.task.sample_count >= MIN_SAMPLES_FOR_THROUGHPUT
        throughput = evaluation.throughput["samples_per_second"] if has_full_batch else None
        overrides = _run_stage(
            output,
            "performance",
            lambda: job.run_performance(settings, directory / PERFORMANCE_DIRECTORY, throughput=throughput),
        )

        result = create_run_result(
            job,
            settings.with_values(**overrides),
            output,
            float_evaluation=float_evaluation,
            evaluation=evaluation,
            fidelities=list(map(SampleFidelity._make, fidelities)),  # a stage's result is stored as JSON lists
            bfloat16_fidelity=bfloat16_fidelity,
            max_kl=max_kl,
            calibration_result=calibration_result,
            calibration_notice=calibration_plan.notice,
        )
        title = result["provenance"]["model"] or job.benchmark.name
        write_text(directory / REPORT_FILE, render_report(title, {**inspection, **quantized_model.describe()}, result))
        write_json(directory / RESULT_FILE, result)
    return result


def _run_stage(output: OutputDirectory, name: str, function: Callable[[], Any]) -> Any:
    if name not in output.progress:
        logger.info("%d/%d %s", list(STAGES).index(name) + 1, len(STAGES), STAGES[name])
    return output.run_stage(name, function)


def _evaluate_model(
    job: BenchmarkJob, settings: LoadGenSettings, output: OutputDirectory, name: str
) -> ModelEvaluation:
    """Time and score the accuracy run whose stage and log directory are named after `name`."""
    directory = output.staging_directory / name
    _, seconds = _run_stage(
        output, f"{name} accuracy", lambda: time_engine_call(job, lambda: job.run_accuracy(settings, directory))
    )
    responses = job.read_responses(directory)
    return ModelEvaluation(
        responses=responses,
        scores=job.score_accuracy_run(directory),
        throughput=compute_throughput(job, responses, seconds),
        size_bytes=count_model_bytes(job.model),
    )


def _inspect_artifact(quantized_model: Model, float_job: BenchmarkJob) -> Inspection:
    """Measure each layer's quantization error on a few tokens of the first evaluation samples."""
    samples = [
        _shorten_sample(sample, is_causal=quantized_model.is_causal)
        for sample in float_job.task.samples[:INSPECTED_SAMPLE_COUNT]
    ]
    analyzer = create_sensitivity_analyzer(quantized_model, quantized_model.load_float_checkpoint(float_job.model))
    return measure_layers(quantized_model.require_artifact(), analyzer, samples)


def _shorten_sample(sample: Sample, *, is_causal: bool) -> Sample:
    if not is_causal:
        return sample._replace(tokens=sample.tokens[:INSPECTED_ENCODER_TOKENS])
    # A prompt starts with the attention sink, and then with a template that all samples share.
    return Sample([sample.tokens[0], *sample.tokens[1:][1 - INSPECTED_DECODER_TOKENS :]])
