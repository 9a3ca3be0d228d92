"""The `score` command: score LoadGen accuracy logs from any system, without loading a model."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, cast

from octavo.data import DataSource
from octavo.errors import InputError, require_choice
from octavo.language.checkpoint import Checkpoint
from octavo.language.tokenizer import load_tokenizer
from octavo.mlperf.loadgen.logs import ACCURACY_TEXT
from octavo.mlperf.loadgen.sharding import gather_responses
from octavo.mlperf.metrics.scores import Scores
from octavo.mlperf.tasks import TASKS
from octavo.mlperf.tasks.encoder import EncoderTask
from octavo.mlperf.verdict import check_mlperf_targets
from octavo.utils.output_file import validate_output_file, write_side_output, write_text
from octavo.utils.text_io import PathLike


class BenchmarkMetrics(TypedDict, total=False):
    """Classifiers report `accuracy`, `bert` the next two, and text generation the rest; `custom` adds `exact_match`."""

    accuracy: float
    exact_match: float
    f1: float
    rouge1: float
    rouge2: float
    rougeL: float
    rougeLsum: float
    gen_len: int
    gen_num: int
    gen_tok_len: int
    tokens_per_sample: float


class ScoreResult(BenchmarkMetrics):
    """Each of the `metrics` argument's names is a further key."""

    mlperf_targets: dict[str, str] | None
    data: str
    template: str
    warnings: list[str]
    written: str | None


def score(
    logs: PathLike | Sequence[PathLike],
    *,
    benchmark: str,
    tokenizer: Any,
    data: DataSource | None = None,
    dtype: str | None = None,
    samples: int | None = None,
    columns: Mapping[str, str] | None = None,
    metrics: Sequence[str] = (),
    out: PathLike | None = None,
    overwrite: bool = False,
    revision: str | None = None,
) -> ScoreResult:
    """Score `logs` against the references in `data`, and write accuracy.txt to `out` or beside the logs.

    `revision` is the hub revision of `tokenizer`. `metrics` names `evaluate` metrics, whose own code is run.
    """
    require_choice("benchmark", benchmark.lower(), TASKS)
    log_paths = [Path(logs)] if isinstance(logs, str | os.PathLike) else [Path(log) for log in logs]
    if not log_paths:
        raise InputError("no accuracy log was given")
    validate_output_file(out, overwrite=overwrite)
    metric_names = [metrics] if isinstance(metrics, str) else metrics
    extra_metrics = {name: _load_metric(name) for name in metric_names}

    task_class = TASKS[benchmark.lower()]
    config = _load_encoder_config(tokenizer, revision, benchmark) if issubclass(task_class, EncoderTask) else None
    loaded_tokenizer = load_tokenizer(tokenizer, revision=revision)
    task = task_class.load(data, loaded_tokenizer, columns=columns, row_limit=samples, config=config)
    scores = task.score(gather_responses(log_paths, task.sample_count), dtype)
    result = {
        **scores.metrics,
        **{name: _compute_metric(name, metric, scores) for name, metric in extra_metrics.items()},
        "mlperf_targets": check_mlperf_targets(task.benchmark, scores.metrics, task.sample_count),
        "data": task.data,
        "template": task.template,
        "warnings": list(scores.warnings),
        "written": _write_accuracy_text(scores, log_paths, out, overwrite=overwrite),
    }
    return cast(ScoreResult, result)


def _load_encoder_config(source: Any, revision: str | None, benchmark: str) -> Any:
    """Read the labels and the length limit from the model that `tokenizer` names."""
    checkpoint = Checkpoint.open(source, revision=revision) if isinstance(source, str | os.PathLike) else None
    if checkpoint is None or checkpoint.architecture.default_benchmark != benchmark.lower():
        raise InputError(f"--tokenizer must be the repository id or directory of the {benchmark} model")
    return checkpoint.config


def _write_accuracy_text(scores: Scores, log_paths: list[Path], out: PathLike | None, *, overwrite: bool) -> str | None:
    """Return the path that was written. Without `out`, logs in different directories have no default path."""
    if out is not None:
        write_text(Path(out), scores.format_accuracy_text())
        return str(out)
    is_run_directory = len(log_paths) == 1 and log_paths[0].is_dir()
    directories = set(log_paths) if is_run_directory else {path.parent for path in log_paths}
    if len(directories) > 1:
        return None
    return write_side_output(directories.pop() / ACCURACY_TEXT, scores.format_accuracy_text(), overwrite=overwrite)


def _load_metric(name: str) -> Any:
    try:
        import evaluate
    except ImportError as error:
        raise InputError("--metric needs the `evaluate` package; run `pip install evaluate`") from error
    try:
        return evaluate.load(name)
    except Exception as error:  # the metric's own code can raise anything
        raise InputError(f"cannot load the metric {name!r}: {error}") from error


def _compute_metric(name: str, metric: Any, scores: Scores) -> dict[str, Any]:
    try:
        return metric.compute(predictions=scores.predictions, references=scores.references)
    except Exception as error:  # the metric's own code can raise anything
        raise InputError(f"the metric {name!r} failed: {error}") from error
