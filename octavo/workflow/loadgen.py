"""The `loadgen` command: one LoadGen run, or an accuracy run in shards."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from octavo import defaults
from octavo.data import DataSource
from octavo.errors import InputError, require_choice, require_integers
from octavo.generators.generator import BatchingConfig
from octavo.mlperf.benchmarks import parse_scenario
from octavo.mlperf.loadgen.logs import ACCURACY_LOG, ACCURACY_TEXT, DETAIL_LOG, SUMMARY_LOG, read_detail_log
from octavo.mlperf.loadgen.settings import USER_CONF, LoadGenSettings
from octavo.mlperf.loadgen.user_conf import read_user_conf
from octavo.runtime.loader import load
from octavo.utils.distributed import get_rank_and_world_size
from octavo.utils.output_directory import open_output_directory, validate_output_directory
from octavo.utils.text_io import PathLike
from octavo.workflow.common.benchmark_job import (
    TEXT_LOG_BYTES,
    BenchmarkJob,
    create_job_for_data,
    validate_job_options,
)
from octavo.workflow.common.loadgen_result import LoadGenResult, create_accuracy_result, create_performance_result
from octavo.workflow.common.sharded_run import (
    PendingShardsResult,
    delete_foreign_shards,
    run_shards,
    validate_shard_directory,
)

MODES = ("accuracy", "performance")
_RUN_FILES = (ACCURACY_LOG, DETAIL_LOG, SUMMARY_LOG, USER_CONF)


def loadgen(
    model: Any,
    out: PathLike,
    *,
    scenario: str = defaults.SCENARIO,
    mode: str = defaults.LOADGEN_MODE,
    data: DataSource | None = None,
    samples: int | None = None,
    benchmark: str | None = None,
    columns: Mapping[str, str] | None = None,
    user_conf: PathLike | None = None,
    duration: float | None = None,
    target_qps: float | None = None,
    find_peak: bool = False,
    shards: int | None = None,
    shard: int | None = None,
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
) -> LoadGenResult | PendingShardsResult:
    """Run LoadGen on `model`, write its logs to `out`, and score an accuracy run.

    `shards` splits an accuracy run, and `shard` selects one part of it. Under torchrun, the ranks share the shards,
    and only rank 0 returns the scores. Repeating an interrupted call resumes it.
    """
    output_directory = Path(out)
    scenario = parse_scenario(scenario)
    require_choice("mode", str(mode).lower(), MODES)
    is_accuracy = mode.lower() == "accuracy"
    validate_job_options(samples=samples, max_new_tokens=max_new_tokens, duration=duration, target_qps=target_qps)
    if find_peak and (is_accuracy or scenario not in ("Server", "Interactive")):
        raise InputError("--find-peak needs --mode performance and the Server or Interactive scenario")
    shard_count = _get_shard_count(shards, shard)
    if shard_count is None:
        validate_output_directory(output_directory, overwrite=overwrite)
    elif is_accuracy:
        validate_shard_directory(output_directory, overwrite=overwrite)
    else:
        raise InputError("only an accuracy run can be split into shards or across ranks")
    batching = BatchingConfig(cache=cache, cache_tokens=cache_tokens, sequences=sequences, step_tokens=step_tokens)
    user_conf_entries = None if user_conf is None else read_user_conf(Path(user_conf))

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
        require_references=is_accuracy,
    )
    settings = job.create_settings(scenario, user_conf=user_conf_entries, duration=duration, target_qps=target_qps)
    if shard_count is not None:
        return run_shards(
            job, settings, output_directory, shard_count=shard_count, shard_index=shard, overwrite=overwrite
        )

    if is_accuracy:
        result = _run_accuracy(job, settings, output_directory, overwrite)
    else:
        result = _run_performance(job, settings, output_directory, overwrite, find_peak)
    # `score` would read the shards of a replaced run instead of the new log. A resumed call may lack `overwrite`.
    delete_foreign_shards(output_directory, expected_shards=[], overwrite=True)
    return result


def _get_shard_count(shards: int | None, shard: int | None) -> int | None:
    """Validate the sharding options, and return None for a run that is not split."""
    require_integers(1, shards=shards)
    require_integers(0, shard=shard)
    _, world_size = get_rank_and_world_size()
    if shards is None and shard is None and world_size == 1:
        return None
    shard_count = world_size if shards is None else shards
    if shard is not None and world_size > 1:
        raise InputError("--shard cannot be used under torchrun, where the rank selects the shards")
    if shard is not None and shard >= shard_count:
        raise InputError(f"shard must be less than --shards ({shard_count}), got {shard}")
    return shard_count


def _run_accuracy(job: BenchmarkJob, settings: LoadGenSettings, directory: Path, overwrite: bool) -> LoadGenResult:
    with open_output_directory(
        directory,
        job={"mode": "accuracy", **job.get_identity(settings, is_timed=False)},
        overwrite=overwrite,
        manifest=ACCURACY_TEXT,
        output_patterns=(*_RUN_FILES, ACCURACY_TEXT),
    ) as output:
        log_directory = output.staging_directory
        output.require_free_space(job.estimate_log_bytes())
        output.run_stage("accuracy", lambda: job.run_accuracy(settings, log_directory))
        scores = job.score_accuracy_run(log_directory)
        return create_accuracy_result(job, settings, [read_detail_log(log_directory)], scores)


def _run_performance(
    job: BenchmarkJob, settings: LoadGenSettings, directory: Path, overwrite: bool, find_peak: bool
) -> LoadGenResult:
    with open_output_directory(
        directory,
        job={"mode": ["performance", find_peak], **job.get_identity(settings, is_timed=True)},
        overwrite=overwrite,
        manifest=SUMMARY_LOG,
        output_patterns=_RUN_FILES,
    ) as output:
        log_directory = output.staging_directory
        output.require_free_space(TEXT_LOG_BYTES)
        overrides = output.run_stage(
            "performance", lambda: job.run_performance(settings, log_directory, find_peak=find_peak)
        )
        return create_performance_result(job, settings.with_values(**overrides), read_detail_log(log_directory))
