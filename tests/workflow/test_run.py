import importlib
import json

import markupsafe
import pytest

import octavo
from octavo.mlperf.loadgen.sharding import gather_responses
from octavo.mlperf.tasks import TASKS
from octavo.utils.output_directory import WORK_DIRECTORY
from octavo.workflow import calibration_plan
from tests import tiny
from tests.support.loadgen import QUESTION_ROWS, SUMMARY_ROWS, record_loadgen_runs, remove_sentence_splitter

run_module = importlib.import_module("octavo.workflow.run")

EVALUATION = {"data": "sample", "samples": 8, "max_new_tokens": 8}
OPTIONS = EVALUATION | {"calibration_samples": 4, "duration": 0.0001}


def remove_timings_and_paths(result):
    calibration = {name: value for name, value in result["calibration"].items() if name not in ("seconds", "artifact")}
    performance = {name: value for name, value in result["performance"].items() if "_per_second" not in name}
    del performance["against_float"]
    return result | {"calibration": calibration, "performance": performance | {"target_qps": None}, "report": None}


def list_files(directory):
    return sorted(path.relative_to(directory) for path in directory.rglob("*"))


def count_calls(monkeypatch, name, failing_calls=(), module=run_module):
    """Record the calls of the function `name`; those at the one-based `failing_calls` raise OSError instead."""
    calls = []
    function = getattr(module, name)

    def record_call(*arguments, **options):
        calls.append(arguments)
        if len(calls) in failing_calls:
            raise OSError("transient failure")
        return function(*arguments, **options)

    monkeypatch.setattr(module, name, record_call)
    return calls


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "metric"), [("bert", "f1"), ("gptj", "rouge1"), ("llama", "rouge1")])
def test_run_matches_separate_loadgen_runs(architecture, metric, checkpoints, tmp_path):
    out = tmp_path / "out"
    result = octavo.run(checkpoints[architecture], out, **OPTIONS)
    assert result == json.loads((out / "result.json").read_text())
    for name, model in (("float", checkpoints[architecture]), ("quantized", out / "artifact")):
        expected = octavo.loadgen(model, tmp_path / name, **EVALUATION)
        assert result[name].items() <= expected.items()
        assert gather_responses([out / name], result["samples"]) == gather_responses(
            [tmp_path / name], result["samples"]
        )
    assert metric in result["recovery"]
    assert (result["verdict"], result["qlevel"], result["performance"]["valid"]) == ("inconclusive", 4, True)
    assert (result["data"], result["template"]) == ("sample", result["benchmark"])
    assert "4 samples of Octavo's bundled, model-written passages" in result["calibration_notice"]
    fidelity = result["fidelity"]
    assert 0 < fidelity["kl_interval"][0] < fidelity["kl"] < fidelity["kl_interval"][1] < 0.01
    assert 0 < fidelity["bfloat16"]["kl"] < 0.01
    assert result["size"]["bytes"] < result["size"]["float_bytes"]
    assert result["performance"]["against_float"]["speedup"] > 0
    report = (out / "report.html").read_text()
    assert report.index("KL divergence") < report.index("Verdict")
    assert markupsafe.escape(result["examples"][0]["prompt"]) in report
    assert "inconclusive" in report
    assert str(tmp_path) not in report
    assert str(checkpoints[architecture]) not in report


@pytest.mark.slow
def test_run_resumes_after_failure_in_each_stage(checkpoints, tmp_path, monkeypatch):
    expected = octavo.run(checkpoints["llama"], tmp_path / "uninterrupted", **OPTIONS)
    calibrations = count_calls(monkeypatch, "calibrate", module=calibration_plan)
    inspections = count_calls(monkeypatch, "_inspect_artifact", failing_calls=[1])
    count_calls(monkeypatch, "render_report", failing_calls=[1])
    loadgen_runs = record_loadgen_runs(monkeypatch, interrupted_calls=[1, 3, 5])
    out = tmp_path / "out"
    for error_type in (OSError, KeyboardInterrupt, KeyboardInterrupt, KeyboardInterrupt, OSError):
        with pytest.raises(error_type):
            octavo.run(checkpoints["llama"], out, **OPTIONS)
        assert [path.name for path in out.iterdir()] == [WORK_DIRECTORY]
    with pytest.raises(octavo.InputError, match="different calibration data"):
        octavo.run(checkpoints["llama"], out, **OPTIONS | {"calibration_samples": 3})

    result = octavo.run(checkpoints["llama"], out, **OPTIONS)
    assert remove_timings_and_paths(result) == remove_timings_and_paths(expected)
    assert list_files(out) == list_files(tmp_path / "uninterrupted")
    assert (len(calibrations), len(inspections)) == (1, 2)
    assert [run.name for run in loadgen_runs] == ["float"] * 2 + ["quantized"] * 2 + ["performance"] * 2


@pytest.mark.slow
def test_run_fails_model_that_loses_its_accuracy(checkpoints, tmp_path, monkeypatch):
    sample_count = octavo.loadgen(checkpoints["bert"], tmp_path / "float", data="sample")["samples"]
    task = TASKS["bert"].load("sample", tiny.build_tokenizer(False))
    float_answers = task.score(gather_responses([tmp_path / "float"], sample_count)).predictions
    rows = [row | {"output": answer} for row, answer in zip(task.rows, float_answers, strict=True)]

    def calibrate_other_weights(model, out, **options):
        other_model = tiny.build_model("bert")
        other_model.qa_outputs.weight.data *= -1
        return octavo.calibrate(other_model, out, tokenizer=model.checkpoint.tokenizer, **options)

    monkeypatch.setattr(calibration_plan, "calibrate", calibrate_other_weights)
    monkeypatch.setattr(run_module, "_inspect_artifact", lambda *arguments: {})
    monkeypatch.setattr(run_module, "render_report", lambda *arguments: "")
    result = octavo.run(checkpoints["bert"], tmp_path / "out", data=rows, calibration="sample", duration=0.0001)
    assert result["verdict"] == "fail"
    assert result["calibration_notice"] is None


@pytest.mark.slow
def test_run_without_sentence_splitter_says_why_it_cannot_pass(checkpoints, tmp_path, monkeypatch, caplog):
    remove_sentence_splitter(monkeypatch)
    result = octavo.run(checkpoints["llama"], tmp_path, max_kl=1, **OPTIONS)
    assert result["verdict"] == "inconclusive"
    assert any("rougeLsum" in reason and "punkt_tab" in reason for reason in result["verdict_reasons"])
    assert "the verdict cannot be pass" in caplog.text


@pytest.mark.slow
def test_run_fails_above_max_kl(checkpoints, tmp_path):
    result = octavo.run(checkpoints["bert"], tmp_path, max_kl=1e-9, **OPTIONS | {"data": iter(QUESTION_ROWS)})
    assert result["verdict"] == "fail"
    assert "exceeds --max-kl" in result["verdict_reasons"][0]


@pytest.mark.parametrize(
    ("architecture", "options", "message"),
    [
        ("bert", {"data": [*QUESTION_ROWS, QUESTION_ROWS[0] | {"output": []}]}, "row 10"),
        ("llama", {"data": [*SUMMARY_ROWS, {"input": "a " * 5000, "output": "a"}]}, "sample 9"),
        ("llama", {"recipe": "missing"}, "missing"),
        ("llama", {"calibration": "missing.jsonl"}, r"missing\.jsonl"),
        ("llama", {"max_kl": float("nan")}, "max_kl"),
        ("llama", {"qlevel": 7}, "qlevel"),
        ("llama", {"kv_format": "int3"}, "kv_format"),
        ("llama", {"cache": "ring"}, "cache"),
        ("llama", {"duration": float("inf")}, "duration"),
    ],
)
def test_invalid_input_is_rejected_before_calibration(
    architecture, options, message, checkpoints, tmp_path, monkeypatch
):
    calibrations = count_calls(monkeypatch, "calibrate", module=calibration_plan)
    with pytest.raises(octavo.InputError, match=message):
        octavo.run(checkpoints[architecture], tmp_path / "out", **OPTIONS | {"samples": None} | options)
    assert calibrations == []
    assert not list(tmp_path.iterdir())


def test_artifact_as_model_raises_input_error(artifacts, tmp_path):
    with pytest.raises(octavo.InputError, match="already an artifact"):
        octavo.run(artifacts["llama"], tmp_path, **OPTIONS)
