import json

import pytest

from octavo.errors import InputError
from octavo.mlperf.loadgen.logs import ACCURACY_LOG, write_accuracy_log
from octavo.mlperf.loadgen.sharding import gather_responses
from octavo.utils.output_directory import WORK_DIRECTORY

RESPONSES = [bytes([index]) for index in range(7)]


def write_shard(parent, index, job="job"):
    """Write shard `index` of 3 in the format of release 0.3.0."""
    directory = parent / f"shard-{index}-of-3"
    directory.mkdir(parents=True)
    write_accuracy_log(directory / ACCURACY_LOG, RESPONSES[index::3])
    (directory / "shard.json").write_text(json.dumps({"number": index, "shards": 3, "job": job}))
    return directory


def test_shards_merge_in_any_order(tmp_path):
    directories = [write_shard(tmp_path, index) for index in (2, 0, 1)]
    assert gather_responses(directories, 7) == RESPONSES
    assert gather_responses([tmp_path], 7) == RESPONSES


def test_missing_repeated_or_foreign_shard_raises_input_error(tmp_path):
    first = write_shard(tmp_path, 0)
    third = write_shard(tmp_path, 2)
    with pytest.raises(InputError, match="shard-1-of-3 is missing"):
        gather_responses([first, third], 7)
    with pytest.raises(InputError, match="different runs"):
        gather_responses([first, write_shard(tmp_path / "other", 1, job="other"), third], 7)
    with pytest.raises(InputError, match="shard-2-of-3 is given 2 times"):
        gather_responses([first, write_shard(tmp_path, 1), third, write_shard(tmp_path / "copy", 2)], 7)


@pytest.mark.parametrize("manifest", [[], {"number": 0}, {"number": 0, "shards": 10**12, "job": ""}])
def test_corrupt_manifest_raises_input_error(manifest, tmp_path):
    (write_shard(tmp_path, 0) / "shard.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=r"shard\.json is corrupt"):
        gather_responses([tmp_path], 7)


def test_uncommitted_directory_raises_input_error(tmp_path):
    write_accuracy_log(tmp_path / ACCURACY_LOG, RESPONSES)
    (tmp_path / WORK_DIRECTORY).mkdir()
    with pytest.raises(InputError, match="incomplete"):
        gather_responses([tmp_path], 7)


@pytest.mark.parametrize(
    ("log_count", "sample_count", "message"),
    [(1, 9, "2 of 9 samples are missing"), (1, 6, "response to sample 6"), (2, 7, "sample 0 is logged twice")],
)
def test_log_that_does_not_match_data_raises_input_error(log_count, sample_count, message, tmp_path):
    write_accuracy_log(tmp_path / "log.json", RESPONSES)
    with pytest.raises(InputError, match=message):
        gather_responses([tmp_path / "log.json"] * log_count, sample_count)
