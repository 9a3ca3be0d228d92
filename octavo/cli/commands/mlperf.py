"""Commands for MLPerf Inference."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import octavo
from octavo import defaults
from octavo.cli import options, output
from octavo.cli.app import register_command
from octavo.cli.output import Result

PANEL = "MLPerf"


def _print_submission(result: Result) -> None:
    """Omit the fields that repeat the first scenario, and each scenario's details."""
    summary = {name: value for name, value in result.items() if name not in ("accuracy", "performance", "scenarios")}
    for scenario, scenario_result in result["scenarios"].items():
        fields = {**scenario_result["accuracy"], **scenario_result["performance"]}
        summary[scenario] = {name: value for name, value in fields.items() if isinstance(value, float)}
    output.print_fields(summary)


@register_command(PANEL)
def loadgen(
    model: options.Model,
    out: options.OutputDirectory,
    overwrite: options.Overwrite = False,
    scenario: Annotated[str, Option(help="Offline, Server, SingleStream or Interactive.")] = defaults.SCENARIO,
    mode: Annotated[str, Option(help="accuracy or performance.")] = defaults.LOADGEN_MODE,
    data: options.Data = None,
    samples: options.Samples = None,
    benchmark: options.Benchmark = None,
    columns: options.Columns = None,
    user_conf: options.UserConf = None,
    duration: options.Duration = None,
    target_qps: options.TargetQps = None,
    find_peak: Annotated[bool, Option("--find-peak", help="Search for the highest valid Server QPS.")] = False,
    shards: Annotated[int | None, Option(help="Split an accuracy run into N resumable shards.")] = None,
    shard: Annotated[int | None, Option(help="Run only the shard with this index, from 0.")] = None,
    max_new_tokens: options.MaxNewTokens = None,
    cache: options.Cache = defaults.CACHE,
    cache_tokens: options.CacheTokens = None,
    sequences: options.Sequences = None,
    step_tokens: options.StepTokens = None,
    revision: options.Revision = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    qlevel: options.Qlevel = None,
    kv_format: options.KvFormat = None,
    compile: options.Compile = None,
    tokenizer: options.Tokenizer = None,
) -> Result:
    """Run one LoadGen test, and score it in accuracy mode. Exits 1 if the run is invalid."""
    return octavo.loadgen(
        model=model,
        out=out,
        overwrite=overwrite,
        scenario=scenario,
        mode=mode,
        data=data,
        samples=samples,
        benchmark=benchmark,
        columns=options.parse_columns(columns),
        user_conf=user_conf,
        duration=duration,
        target_qps=target_qps,
        find_peak=find_peak,
        shards=shards,
        shard=shard,
        max_new_tokens=max_new_tokens,
        cache=cache,
        cache_tokens=cache_tokens,
        sequences=sequences,
        step_tokens=step_tokens,
        revision=revision,
        device=device,
        dtype=dtype,
        qlevel=qlevel,
        kv_format=kv_format,
        compile=compile,
        tokenizer=tokenizer,
    )


@register_command(PANEL)
def score(
    logs: Annotated[list[Path], Argument(help="Accuracy logs, or the directories of a run or its shards.")],
    benchmark: Annotated[str, Option(help=f"{options.BENCHMARK_NAMES}.")],
    tokenizer: Annotated[str, Option(help="A hub model, a directory, or BERT's vocab.txt.")],
    data: options.Data = None,
    samples: options.Samples = None,
    columns: options.Columns = None,
    dtype: Annotated[
        str | None, Option(help="Dtype of the logged token ids: int32 or int64. Default: inferred.")
    ] = None,
    metrics: Annotated[
        list[str] | None, Option("--metric", help="Add an `evaluate` metric. This runs that metric's code.")
    ] = None,
    out: Annotated[Path | None, Option(help="The file for the scores. Default: accuracy.txt beside the log.")] = None,
    overwrite: options.Overwrite = False,
    revision: options.Revision = None,
) -> Result:
    """Score LoadGen accuracy logs from any system."""
    return octavo.score(
        logs=logs,
        benchmark=benchmark,
        tokenizer=tokenizer,
        data=data,
        samples=samples,
        columns=options.parse_columns(columns),
        dtype=dtype,
        metrics=metrics or (),
        out=out,
        overwrite=overwrite,
        revision=revision,
    )


@register_command(PANEL, _print_submission)
def submission(
    model: options.Model,
    out: Annotated[Path, Option(help="The output directory, which may hold other benchmarks.")],
    overwrite: options.Overwrite = False,
    scenario: Annotated[str | None, Option(help="Run only this scenario. Default: all that are required.")] = None,
    system_type: Annotated[str | None, Option(help="datacenter or edge. Default: the benchmark's.")] = None,
    accuracy_target: Annotated[str | None, Option(help="99 or 99.9. Default: the benchmark's lowest.")] = None,
    submitter: Annotated[str, Option(help="The submitter's name in the tree.")] = defaults.SUBMITTER,
    system: Annotated[str, Option(help="The system's name in the tree.")] = defaults.SYSTEM,
    data: options.Data = None,
    samples: options.Samples = None,
    benchmark: options.Benchmark = None,
    columns: options.Columns = None,
    user_conf: options.UserConf = None,
    duration: options.Duration = None,
    target_qps: options.TargetQps = None,
    max_new_tokens: options.MaxNewTokens = None,
    cache: options.Cache = defaults.CACHE,
    cache_tokens: options.CacheTokens = None,
    sequences: options.Sequences = None,
    step_tokens: options.StepTokens = None,
    revision: options.Revision = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    qlevel: options.Qlevel = None,
    kv_format: options.KvFormat = None,
    compile: options.Compile = None,
    tokenizer: options.Tokenizer = None,
) -> Result:
    """Run accuracy, performance and compliance tests into a submission tree. Exits 1 if one fails."""
    return octavo.submission(
        model=model,
        out=out,
        overwrite=overwrite,
        scenario=scenario,
        system_type=system_type,
        accuracy_target=accuracy_target,
        submitter=submitter,
        system=system,
        data=data,
        samples=samples,
        benchmark=benchmark,
        columns=options.parse_columns(columns),
        user_conf=user_conf,
        duration=duration,
        target_qps=target_qps,
        max_new_tokens=max_new_tokens,
        cache=cache,
        cache_tokens=cache_tokens,
        sequences=sequences,
        step_tokens=step_tokens,
        revision=revision,
        device=device,
        dtype=dtype,
        qlevel=qlevel,
        kv_format=kv_format,
        compile=compile,
        tokenizer=tokenizer,
    )
