"""The `bench` command on tiny workloads. No test here judges a speed."""

import json
import math
import statistics
from pathlib import Path

import pytest

import octavo
from octavo.perf import openvino_baseline, workloads

RELEASED_KEYS_PATH = Path(__file__).parents[1] / "fixtures/release_0_3_0/json_keys.json"


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "bert"])
def test_bench_reports_loadgen_runs_and_baseline(architecture, tiny_workloads, monkeypatch, tmp_path):
    workload = tiny_workloads[architecture]
    monkeypatch.setitem(workloads.WORKLOADS, "tiny", workload)
    monkeypatch.setattr(workloads, "MAX_SAMPLE_COUNT", 32)
    monkeypatch.setattr(openvino_baseline, "is_installed", lambda: False)
    output_path = tmp_path / "bench.json"
    output_path.write_text("an earlier result")

    report = octavo.bench("tiny", duration=0.2, repeats=2, out=output_path, overwrite=True)

    assert json.loads(output_path.read_text()) == report
    (result,) = report["results"]
    actual_keys = {*report, *(f"results.{key}" for key in result)}
    assert actual_keys >= set(json.loads(RELEASED_KEYS_PATH.read_text())["bench"])
    assert result["qlevel"] == 4
    assert len(result["runs"]) == 2
    assert result["octavo"] == statistics.median(result["runs"])
    units_per_sample = 1 if workload.decoding is None else workload.decoding.max_new_tokens
    assert result["runs"][-1] == pytest.approx(units_per_sample * result["loadgen"]["samples_per_second"], rel=1e-3)
    assert list(result["peers"]) == ["transformers"]
    assert 0 < result["peers"]["transformers"] < math.inf


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        ([], {}, "workloads is empty"),
        ("llama-9b", {}, "the workload must be one of"),
        ("smollm2-cpu", {"duration": math.nan}, "duration must be a finite number"),
        ("smollm2-cpu", {"repeats": 1.5}, "repeats must be an integer"),
        ("smollm2-cpu", {"peer_dtype": "int8"}, "peer_dtype must be one of"),
        (["smollm2-cpu", "llama-8b"], {"device": "cpu"}, "llama-8b requires a GPU"),
    ],
)
def test_invalid_option_raises_input_error(names, options, message):
    with pytest.raises(octavo.InputError, match=message):
        octavo.bench(names, **options)


def test_existing_output_is_kept_without_overwrite(tmp_path):
    output_path = tmp_path / "bench.json"
    output_path.write_text("an earlier result")
    with pytest.raises(octavo.InputError, match="--overwrite"):
        octavo.bench("smollm2-cpu", out=output_path)
    assert output_path.read_text() == "an earlier result"
