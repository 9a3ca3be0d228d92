"""An accuracy run in shards. Each shard is its own output directory, so processes can run shards concurrently."""

import logging
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from octavo.errors import InputError
from octavo.mlperf.loadgen.logs import ACCURACY_LOG, ACCURACY_TEXT, read_detail_log, write_accuracy_log
from octavo.mlperf.loadgen.settings import LoadGenSettings
from octavo.mlperf.loadgen.sharding import (
    SHARD_MANIFEST,
    SHARD_PATTERN,
    Shard,
    create_shards,
    delete_shard,
    gather_responses,
    read_shard,
)
from octavo.runtime.model import ModelInfo
from octavo.utils.distributed import get_rank_and_world_size, synchronize_ranks
from octavo.utils.hashing import hash_value
from octavo.utils.output_directory import FILE_LIST, open_output_directory, validate_output_directory
from octavo.version import __version__
from octavo.workflow.common.benchmark_job import BenchmarkJob
from octavo.workflow.common.loadgen_result import LoadGenResult, create_accuracy_result

logger = logging.getLogger(__name__)

MERGE_LOCK = ".merge.lock"


class PendingShardsResult(ModelInfo):
    """The result while shards are missing, and on every rank but 0. `valid` covers the finished shards only."""

    valid: bool
    problems: list[str]
    pending: list[str]
    data: str
    template: str


def validate_shard_directory(directory: Path, *, overwrite: bool) -> None:
    """Check, before a model is loaded, that `directory` is new, is empty or holds shards."""
    try:
        validate_output_directory(directory, overwrite=overwrite, allow_unfinished=False)
    except InputError:
        # Checked second, because another process may create the first shard at any time.
        if not any(directory.glob(SHARD_PATTERN)):
            raise


def delete_foreign_shards(directory: Path, expected_shards: Sequence[Shard], *, overwrite: bool) -> None:
    """Delete each finished shard in `directory` that is not in `expected_shards`; without `overwrite`, reject it."""
    shards_by_name = {shard.name: shard for shard in expected_shards}
    for shard_directory in sorted(directory.glob(SHARD_PATTERN)):
        shard = read_shard(shard_directory)
        if shard is None or shard == shards_by_name.get(shard_directory.name):
            continue
        if not overwrite:
            raise InputError(
                f"{shard_directory} is from a run with another model, data, settings, scenario, shard count or "
                "Octavo version; choose another --out, or pass --overwrite to discard it"
            )
        delete_shard(shard_directory)


def run_shards(
    job: BenchmarkJob,
    settings: LoadGenSettings,
    directory: Path,
    *,
    shard_count: int,
    shard_index: int | None,
    overwrite: bool,
) -> LoadGenResult | PendingShardsResult:
    """Run this rank's unfinished shards, or only `shard_index`, and score the run if all shards are finished."""
    if shard_count > job.task.sample_count:
        raise InputError(f"shards must be at most the number of samples ({job.task.sample_count}), got {shard_count}")
    identity = job.get_identity(settings, is_timed=False)
    shards = create_shards(shard_count, hash_value([identity, __version__]))
    delete_foreign_shards(directory, shards, overwrite=overwrite)

    rank, world_size = get_rank_and_world_size()
    assigned_shards = shards[rank::world_size] if shard_index is None else [shards[shard_index]]
    with synchronize_ranks(job.model.device):
        for shard in assigned_shards:
            if not _is_finished(directory / shard.name):
                _run_shard(job, settings, shard, directory / shard.name, overwrite)

    pending_names = [shard.name for shard in shards if not _is_finished(directory / shard.name)]
    logs = [read_detail_log(directory / shard.name) for shard in shards if shard.name not in pending_names]
    if pending_names or rank != 0:
        return PendingShardsResult(
            valid=all(log.valid for log in logs),
            problems=[problem for log in logs for problem in log.problems],
            pending=pending_names,
            data=job.task.data,
            template=job.task.template,
            **job.model.describe(),
        )

    responses = gather_responses([directory / shard.name for shard in shards], job.task.sample_count)
    # Two processes that finish their shards at the same time both merge, one after the other.
    with (
        FileLock(directory / MERGE_LOCK),
        open_output_directory(directory, job=identity, overwrite=True, manifest=ACCURACY_TEXT) as output,
    ):
        write_accuracy_log(output.staging_directory / ACCURACY_LOG, responses)
        scores = job.score_accuracy_run(output.staging_directory)
    return create_accuracy_result(job, settings, logs, scores)


def _is_finished(shard_directory: Path) -> bool:
    return (shard_directory / FILE_LIST).exists() and (shard_directory / SHARD_MANIFEST).exists()


def _run_shard(job: BenchmarkJob, settings: LoadGenSettings, shard: Shard, directory: Path, overwrite: bool) -> None:
    logger.info("running %s", shard.name)
    identity = job.get_identity(settings, is_timed=False)
    with open_output_directory(directory, job=identity, overwrite=overwrite, manifest=SHARD_MANIFEST) as output:
        output.require_free_space(job.estimate_log_bytes(shard.sample_slice))
        output.run_stage("accuracy", lambda: job.run_accuracy(settings, output.staging_directory, shard.sample_slice))
        shard.write_manifest(output.staging_directory)
