"""The `gate` command: compare a model's per-sample scores and KL divergence with a stored baseline."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from octavo import defaults
from octavo.data import DataSource
from octavo.errors import InputError, require_choice, require_finite_numbers
from octavo.generators.generator import BatchingConfig
from octavo.mlperf.metrics.rouge import MISSING_PUNKT_REASON
from octavo.runtime.loader import load
from octavo.utils.output_file import write_text
from octavo.utils.text_io import PathLike, read_text_prefix
from octavo.workflow.common.baseline import KL, Baseline
from octavo.workflow.common.benchmark_job import BenchmarkJob, create_job_for_data, validate_job_options
from octavo.workflow.common.gate_measurement import hash_row, load_reference_model, measure_samples
from octavo.workflow.common.gate_result import GateResult, describe_regression, format_junit, list_changed_samples
from octavo.workflow.common.regression import compare_with_baseline

_PREFIX_CHARACTERS = 200  # enough to recognize a file that `gate` may replace


def gate(
    model: Any,
    baseline: PathLike,
    data: DataSource,
    *,
    update: bool = False,
    junit: PathLike | None = None,
    tolerances: Mapping[str, float] | None = None,
    against: Any = None,
    kl: bool = True,
    samples: int | None = None,
    benchmark: str | None = None,
    columns: Mapping[str, str] | None = None,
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
) -> GateResult:
    """Run `model` on `data`, and test each metric for a regression from the file `baseline`.

    Args:
        update: Write the baseline instead.
        junit: A JUnit XML report to write.
        tolerances: For a metric, the largest adverse change that passes, as a fraction of the baseline's mean.
        against: The float model for the KL divergence. The default is the one that `model` was calibrated from.
        kl: False gates only the task scores, and needs no float model.
        samples: The number of rows. Like `benchmark` and `max_new_tokens`, it defaults to the baseline's.
    """
    baseline_path = Path(baseline)
    validate_job_options(samples=samples, max_new_tokens=max_new_tokens, duration=None)
    tolerances = {name.lower(): value for name, value in (tolerances or {}).items()}
    _validate_tolerances(tolerances)
    if against is not None and not kl:
        raise InputError("--against is the float model for the KL divergence, which --no-kl omits")
    batching = BatchingConfig(cache=cache, cache_tokens=cache_tokens, sequences=sequences, step_tokens=step_tokens)
    if junit is not None and Path(junit).resolve() == baseline_path.resolve():
        raise InputError(f"--junit and --baseline are the same file, {baseline}")
    if junit is not None:
        _validate_replaceable_file(Path(junit), marker="<testsuite", description="a JUnit report")
    stored = None
    if update:
        _validate_replaceable_file(baseline_path, marker='"octavo-gate-', description="a baseline")
    else:
        stored = _read_baseline(baseline_path, tolerances)
        samples = samples or stored.row_limit
        benchmark = benchmark or stored.benchmark
        max_new_tokens = max_new_tokens or stored.max_new_tokens

    loaded_model = load(
        model,
        device=device,
        dtype=dtype,
        qlevel=qlevel,
        kv_format=kv_format,
        tokenizer=tokenizer,
        compile=compile,
        revision=revision,
    )
    job = create_job_for_data(
        loaded_model,
        benchmark=benchmark,
        data=data,
        columns=columns,
        row_limit=samples,
        max_new_tokens=max_new_tokens,
        batching=batching,
    )
    if stored is not None:
        _require_same_inputs(job, stored, baseline_path)
    needs_kl = kl and (stored is None or KL in stored.metric_names or against is not None)
    reference_model = load_reference_model(loaded_model, against) if needs_kl else None
    if stored is not None and needs_kl:
        _require_comparable_kl(stored, baseline_path, has_reference_model=reference_model is not None)
    if reference_model is None and not job.task.has_references:
        raise InputError(f"nothing to gate: {job.task.data} has no references, and there is no KL divergence")

    records, scores = measure_samples(job, reference_model)
    measurement = Baseline(
        format="octavo-gate-1",
        model=dict(loaded_model.describe()),
        benchmark=job.benchmark.name,
        data=job.task.data,
        template=job.task.template,
        row_limit=samples,
        max_new_tokens=job.decoding.max_new_tokens if job.decoding else None,
        samples=records,
    )
    if stored is None:
        baseline_path.parent.mkdir(parents=True, exist_ok=True)
        measurement.write(baseline_path)
        stored = measurement
    _require_same_metrics(measurement, stored, baseline_path)

    metric_tolerances = {name: tolerances[name.lower()] for name in stored.metric_names if name.lower() in tolerances}
    metrics = compare_with_baseline(measurement, stored, metric_tolerances)
    regressions = [describe_regression(name, metric) for name, metric in metrics.items() if not metric["passed"]]
    result = GateResult(
        passed=not regressions,
        metrics=metrics,
        regressions=regressions,
        changed_samples=list_changed_samples(job.task, scores, measurement, stored, metrics),
        updated=update,
        benchmark=job.benchmark.name,
        samples=len(records),
        data=job.task.data,
        template=job.task.template,
        warnings=[text for text in scores.warnings if MISSING_PUNKT_REASON not in text],  # no gated metric needs it
        **loaded_model.describe(),
    )
    if junit is not None:
        Path(junit).parent.mkdir(parents=True, exist_ok=True)
        write_text(Path(junit), format_junit(result, suite_name=baseline_path.stem))
    return result


def _validate_tolerances(tolerances: Mapping[str, float]) -> None:
    for name, value in tolerances.items():
        require_finite_numbers(**{f"the tolerance of {name}": value})
        if value < 0:
            raise InputError(f"the tolerance of {name} must be at least 0, got {value}")
        if value >= 1 and name != KL:
            raise InputError(f"the tolerance of {name} is a fraction of the score, and must be below 1; got {value}")


def _validate_replaceable_file(path: Path, *, marker: str, description: str) -> None:
    """Accept a new file, an empty one, or one that starts like the file that will be written."""
    if not path.exists():
        existing_parent = next(parent for parent in path.resolve().parents if parent.exists())
        if not existing_parent.is_dir():
            raise InputError(f"cannot write {path}: {existing_parent} is not a directory")
        return
    if not path.is_file():
        raise InputError(f"cannot write {path}: it exists and is not a regular file")
    prefix = read_text_prefix(path, _PREFIX_CHARACTERS)
    if prefix.strip() and marker not in prefix:
        raise InputError(f"{path} already exists and is not {description}; choose another file")


def _read_baseline(path: Path, tolerances: Mapping[str, float]) -> Baseline:
    if not path.exists():
        raise InputError(f"the baseline {path} does not exist; create it with --update")
    baseline = Baseline.read(path)
    for name in tolerances:
        require_choice("the metric of --tolerance", name, [metric.lower() for metric in baseline.metric_names])
    return baseline


def _require_same_inputs(job: BenchmarkJob, baseline: Baseline, path: Path) -> None:
    """Raise `InputError` unless `job` has the baseline's benchmark, output length and rows, in the same order."""
    advice = "use the baseline's data and options, or store a new baseline with --update"
    settings = {
        "benchmark": (job.benchmark.name, baseline.benchmark),
        "max_new_tokens": (job.decoding.max_new_tokens if job.decoding else None, baseline.max_new_tokens),
        "the number of rows": (len(job.task.rows), len(baseline.samples)),
    }
    for name, (actual, expected) in settings.items():
        if actual != expected:
            raise InputError(f"{name} is {actual}, but {expected} in {path}; {advice}")
    for index, row in enumerate(job.task.rows):
        if hash_row(row) != baseline.samples[index].input:
            raise InputError(f"sample {index} of {job.task.data} differs from that of {path}; {advice}")


def _require_comparable_kl(baseline: Baseline, path: Path, *, has_reference_model: bool) -> None:
    if KL not in baseline.metric_names:
        raise InputError(f"{path} has no KL divergence to compare; remove --against, or store it with --update")
    if not has_reference_model:
        raise InputError(f"{path} has a KL divergence, and the model is not quantized; pass --against or --no-kl")


def _require_same_metrics(measurement: Baseline, baseline: Baseline, path: Path) -> None:
    different_metrics = set(measurement.metric_names).symmetric_difference(baseline.metric_names) - {KL}
    if different_metrics:
        raise InputError(
            f"only one of {path} and this run has {', '.join(sorted(different_metrics))}; "
            "store a new baseline with --update"
        )
