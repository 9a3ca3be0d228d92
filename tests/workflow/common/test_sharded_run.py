import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import octavo
from octavo.mlperf.loadgen.logs import DETAIL_LOG
from tests.support.loadgen import SUMMARY_ROWS, record_loadgen_runs
from tests.support.ranks import run_on_two_ranks

METRICS = ("rouge1", "rouge2", "rougeL", "gen_num", "gen_tok_len")
OPTIONS = {"data": "sample", "samples": 8, "max_new_tokens": 24, "device": "cpu"}


def select_metrics(result):
    return {name: result[name] for name in METRICS}


@pytest.fixture(scope="module")
def expected_metrics(artifacts, tmp_path_factory):
    result = octavo.loadgen(artifacts["llama"], tmp_path_factory.mktemp("unsharded"), **OPTIONS)
    assert result["rouge1"] > 0
    return select_metrics(result)


@pytest.fixture
def run_loadgen(artifacts):
    return lambda out, **options: octavo.loadgen(artifacts["llama"], out, **OPTIONS | options)


@pytest.mark.slow
def test_shards_from_three_directories_score_as_unsharded_run(expected_metrics, run_loadgen, artifacts, tmp_path):
    for index in range(3):
        assert len(run_loadgen(tmp_path / f"machine{index}", shards=3, shard=index)["pending"]) == 2
    logs = sorted(tmp_path.iterdir(), reverse=True)
    score_options = {"benchmark": "llama3.1-8b", "data": "sample", "samples": 8, "tokenizer": artifacts["llama"]}
    assert select_metrics(octavo.score(logs, **score_options)) == expected_metrics

    run_loadgen(tmp_path / "machine1", shards=3, shard=1, max_new_tokens=5, overwrite=True)
    with pytest.raises(octavo.InputError, match="different runs"):
        octavo.score(logs, **score_options)


@pytest.mark.slow
def test_interrupted_run_repeats_only_unfinished_shards(expected_metrics, run_loadgen, tmp_path, monkeypatch):
    runs = record_loadgen_runs(monkeypatch, interrupted_calls=[3])
    with pytest.raises(KeyboardInterrupt):
        run_loadgen(tmp_path, shards=4)
    assert select_metrics(run_loadgen(tmp_path, shards=4)) == expected_metrics
    assert [run.relative_to(tmp_path).parts[0] for run in runs] == [f"shard-{index}-of-4" for index in (0, 1, 2, 2, 3)]


@pytest.mark.slow
def test_shards_of_another_job_are_rejected(artifacts, checkpoints, tmp_path, monkeypatch):
    def run_second_shard(model=artifacts["llama"], **changes):
        options = {"data": SUMMARY_ROWS, "max_new_tokens": 2, "shards": 2, "shard": 1} | changes
        return octavo.loadgen(model, tmp_path, **options)

    run_second_shard(shard=0)
    other_references = [row | {"output": "another"} for row in SUMMARY_ROWS]
    for changes in (
        {"model": checkpoints["llama"]},
        {"kv_format": "float"},
        {"qlevel": 2},
        {"scenario": "Server"},
        {"max_new_tokens": 3},
        {"samples": 8},
        {"data": other_references},
        {"shards": 3},
    ):
        with pytest.raises(octavo.InputError, match="shard-0-of-2 is from a run with another model"):
            run_second_shard(**changes)
    with monkeypatch.context() as patch, pytest.raises(octavo.InputError, match="Octavo version"):
        patch.setattr("octavo.workflow.common.sharded_run.__version__", "0.0.1")
        run_second_shard()
    assert run_second_shard()["gen_num"] == len(SUMMARY_ROWS)


@pytest.mark.slow
def test_concurrent_shards_share_output_directory(expected_metrics, artifacts, tmp_path):
    options = {name: OPTIONS[name] for name in ("data", "samples", "max_new_tokens")}
    models = [octavo.load(artifacts["llama"], device="cpu") for _ in range(2)]
    with ThreadPoolExecutor() as executor:
        futures = [
            executor.submit(octavo.loadgen, model, tmp_path, shards=2, shard=index, **options)
            for index, model in enumerate(models)
        ]
    merged_results = [future.result() for future in futures if "pending" not in future.result()]
    assert merged_results
    assert all(select_metrics(result) == expected_metrics for result in merged_results)


@pytest.mark.slow
def test_two_ranks_resume_after_one_is_killed(expected_metrics, artifacts, tmp_path):
    options = ["--data=sample", "--samples=8", "--max-new-tokens=24", "--shards=4", "--device=cpu", "--json"]
    arguments = ["loadgen", artifacts["llama"], "--out", tmp_path, *options]
    assert run_on_two_ranks("-m", "tests.support.kill_rank_in_last_shard", *arguments).returncode != 0
    finished_log = tmp_path / "shard-1-of-4" / DETAIL_LOG
    content = finished_log.read_text()
    assert select_metrics(json.loads(run_on_two_ranks("-m", "octavo", *arguments).stdout)) == expected_metrics
    assert finished_log.read_text() == content
