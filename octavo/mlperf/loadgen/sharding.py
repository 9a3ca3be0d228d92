"""Shards of an accuracy run, and merging logs so that each sample has exactly one response."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from octavo.errors import InputError
from octavo.mlperf.loadgen.logs import ACCURACY_LOG, DETAIL_LOG, SUMMARY_LOG, read_accuracy_log
from octavo.mlperf.loadgen.settings import USER_CONF
from octavo.utils.output_directory import FILE_LIST, require_complete
from octavo.utils.output_file import write_json
from octavo.utils.text_io import read_json

SHARD_MANIFEST = "shard.json"
SHARD_PATTERN = "shard-*-of-*"
MAX_SHARD_COUNT = 10**6


class Shard(BaseModel):
    """The manifest of one shard, which holds the samples `index`, `index + shard_count`, and so on."""

    model_config = ConfigDict(frozen=True, populate_by_name=True)

    index: int = Field(alias="number", ge=0)
    shard_count: int = Field(alias="shards", ge=1, le=MAX_SHARD_COUNT)
    job_hash: str = Field(alias="job")  # of everything that determines the responses

    @property
    def name(self) -> str:
        return f"shard-{self.index}-of-{self.shard_count}"

    @property
    def sample_slice(self) -> slice:
        return slice(self.index, None, self.shard_count)

    def write_manifest(self, directory: Path) -> None:
        write_json(directory / SHARD_MANIFEST, self.model_dump(by_alias=True))


def create_shards(shard_count: int, job_hash: str) -> list[Shard]:
    return [Shard(number=index, shards=shard_count, job=job_hash) for index in range(shard_count)]


def read_shard(directory: Path) -> Shard | None:
    """Return the manifest in `directory`, or None if it holds no finished shard."""
    path = directory / SHARD_MANIFEST
    if not path.exists():
        return None
    try:
        return Shard.model_validate(read_json(path))
    except ValidationError as error:
        raise InputError(f"{path} is corrupt: {error}") from error


def delete_shard(directory: Path) -> None:
    """Delete the files of a finished shard, and the directory unless it holds others."""
    for name in (ACCURACY_LOG, DETAIL_LOG, SUMMARY_LOG, USER_CONF, FILE_LIST, SHARD_MANIFEST):
        (directory / name).unlink(missing_ok=True)
    with suppress(OSError):
        directory.rmdir()


def gather_responses(logs: Sequence[Path], sample_count: int) -> list[bytes]:
    """Return the response to each sample, in order. Each log is a file, or the directory of a run or a shard."""
    paths = [path for log in logs for path in _find_accuracy_logs(log)]
    shards = [read_shard(path.parent) for path in paths]
    _require_all_shards([shard for shard in shards if shard is not None])

    responses: dict[int, bytes] = {}
    for path, shard in zip(paths, shards, strict=True):
        for entry in read_accuracy_log(path):
            index = entry.sample_index if shard is None else entry.sample_index * shard.shard_count + shard.index
            if index in responses:
                raise InputError(f"sample {index} is logged twice, the second time in {path}")
            if not 0 <= index < sample_count:
                raise InputError(f"{path} has a response to sample {index}, but the data has {sample_count:,} samples")
            responses[index] = entry.data

    missing_indices = [index for index in range(sample_count) if index not in responses]
    if missing_indices:
        raise InputError(
            f"{len(missing_indices):,} of {sample_count:,} samples are missing from the log, starting with sample "
            f"{missing_indices[0]}; if the run used only the first N rows, pass --samples N"
        )
    return [responses[index] for index in range(sample_count)]


def _find_accuracy_logs(log: Path) -> list[Path]:
    if not log.is_dir():
        return [log]
    directories = sorted(path.parent for path in log.glob(f"{SHARD_PATTERN}/{ACCURACY_LOG}")) or [log]
    for directory in directories:
        require_complete(directory)
    return [directory / ACCURACY_LOG for directory in directories]


def _require_all_shards(shards: Sequence[Shard]) -> None:
    """Require that `shards` is empty, or holds each shard of one job exactly once."""
    if not shards:
        return
    expected_shards = create_shards(shards[0].shard_count, shards[0].job_hash)
    counts = Counter(shards)
    foreign_shards = counts.keys() - expected_shards
    if foreign_shards:
        raise InputError(f"{foreign_shards.pop().name} and {shards[0].name} come from different runs")
    for shard in expected_shards:
        if counts[shard] == 0:
            raise InputError(f"{shard.name} is missing")
        if counts[shard] > 1:
            raise InputError(f"{shard.name} is given {counts[shard]} times")
