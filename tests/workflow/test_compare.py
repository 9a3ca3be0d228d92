import json
from pathlib import Path

import pytest

import octavo
from octavo.cli.evaluation_output import print_comparison
from octavo.workflow.calibration_plan import CalibrationPlan
from octavo.workflow.common.benchmark_job import BenchmarkJob

ROWS = [{"input": f"<script>The bridge reopened {days} days later.", "output": "the bridge"} for days in range(4)]
OPTIONS = {"data": ROWS, "max_new_tokens": 4, "calibration_samples": 2, "max_length": 64}


@pytest.mark.slow
def test_compare_ranks_recipes_resumes_and_matches_run(checkpoints, tmp_path, monkeypatch, capsys):
    generated_models = []
    generate_responses = BenchmarkJob.generate_responses

    def record_generation(job):
        generated_models.append(job.model.describe()["provenance"]["recipe"])
        if len(generated_models) == 4:
            raise KeyboardInterrupt
        return generate_responses(job)

    monkeypatch.setattr(BenchmarkJob, "generate_responses", record_generation)
    out = tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        octavo.compare(checkpoints["llama"], out, recipes="fp8, default", timed_tokens=2, **OPTIONS)
    result = octavo.compare(checkpoints["llama"], out, recipes=["fp8", "default"], timed_tokens=2, **OPTIONS)
    assert generated_models == [None, None, "fp8", "default", "default"]
    assert result == json.loads((out / "result.json").read_text())

    int8, fp8 = result["results"]
    assert (int8["recipe"], fp8["recipe"]) == ("default", "fp8")
    assert result["float"]["bfloat16"]["kl"] < int8["kl"] < int8["kl_interval"][1] < fp8["kl_interval"][0]
    assert int8["samples_per_second"] > 0
    assert octavo.load(int8["artifact"]).artifact.nbytes == int8["bytes"] < result["float"]["bytes"]
    expected = octavo.run(checkpoints["llama"], tmp_path / "run", duration=0.0001, **OPTIONS)
    assert (int8["kl"], int8["top1_agreement"]) == (expected["fidelity"]["kl"], expected["fidelity"]["top1_agreement"])
    assert (result["timed_tokens"], int8["predictions"], int8["scores"]) == (2, 16, {})

    report = Path(result["report"]).read_text()
    assert report.count("<circle") == 4
    assert "&lt;script&gt;The bridge" in report
    assert "<script" not in report
    assert str(tmp_path) not in report
    print_comparison(result)
    assert f"{fp8['kl']:.3g}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("recipes", "message"),
    [
        ("default,missing", "missing"),
        ("default,default", "two recipes"),
        (" , ", "empty"),
        (["default", {"layers": {"absent_layer": {"format": "fp8"}}}], "absent_layer"),
    ],
)
def test_invalid_recipe_is_rejected_before_calibration(recipes, message, checkpoints, tmp_path, monkeypatch):
    monkeypatch.delattr(CalibrationPlan, "write_artifact")
    with pytest.raises(octavo.InputError, match=message):
        octavo.compare(checkpoints["llama"], tmp_path / "out", recipes=recipes, **OPTIONS)
    assert not list(tmp_path.iterdir())
