import json
import shutil
from xml.etree import ElementTree

import pytest

import octavo
from octavo.cli import app
from octavo.workflow.common.baseline import Baseline
from tests.support.loadgen import QUESTION_ROWS, remove_sentence_splitter

MARKUP = '</failure><b>&"]]>\x1b[31m\n::error::'
ROWS = [{"input": f"{MARKUP} The bridge reopened {days} days later.", "output": "the bridge"} for days in range(4)]


@pytest.fixture(scope="module")
def baseline(artifacts, tmp_path_factory):
    path = tmp_path_factory.mktemp("gate") / "new" / "baseline.json"
    assert octavo.gate(artifacts["llama"], path, ROWS, samples=3, max_new_tokens=4, update=True)["updated"]
    return path


def test_same_artifact_passes_with_other_batching_and_without_sentence_splitter(artifacts, baseline, monkeypatch):
    remove_sentence_splitter(monkeypatch)
    result = octavo.gate(artifacts["llama"], baseline, ROWS, sequences=1, step_tokens=16)
    assert result["passed"]
    assert list(result["metrics"]) == ["kl", "rouge1", "rouge2", "rougeL"]
    assert result["metrics"]["kl"]["change"] == pytest.approx(0, abs=1e-3)
    assert (result["samples"], result["changed_samples"], result["regressions"]) == (3, [], [])
    assert "bridge" not in baseline.read_text()


def test_worse_model_exits_1_and_names_metric_and_samples(artifacts, baseline, tmp_path, capsys):
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    junit = tmp_path / "reports" / "gate.xml"
    arguments = ["gate", artifacts["llama"], "--baseline", baseline, "--data", tmp_path / "rows.json", "--junit", junit]
    arguments = [*map(str, arguments), "--kv-format", "fp8"]
    stored_text = baseline.read_text()
    assert app(arguments, standalone_mode=False) == 1
    output = capsys.readouterr().out
    assert "kl regressed from" in output
    assert "\x1b" not in output
    assert "\n::" not in output
    assert baseline.read_text() == stored_text

    suite = ElementTree.parse(junit).find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("4", "1")
    failure = suite.find("testcase[@name='kl']/failure")
    assert sorted(failure.get("message").partition("worst samples: ")[2].split(", ")) == ["0", "1", "2"]
    assert MARKUP.replace("\x1b", "\ufffd") in failure.text

    assert not app([*arguments, "--tolerance", "KL=10000%"], standalone_mode=False)
    assert ElementTree.parse(junit).find("testsuite").get("failures") == "0"


def test_missing_float_model_needs_against_or_no_kl(artifacts, checkpoints, baseline, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    artifact = shutil.copytree(artifacts["llama"], tmp_path / "artifact")
    with pytest.raises(octavo.InputError, match=r"--against.*--no-kl"):
        octavo.gate(artifact, baseline, ROWS)
    with pytest.raises(octavo.InputError, match="different architectures"):
        octavo.gate(artifact, baseline, ROWS, against=checkpoints["gptj"])
    assert "kl" in octavo.gate(artifact, baseline, ROWS, against=checkpoints["llama"])["metrics"]
    assert "kl" not in octavo.gate(artifact, baseline, ROWS, kl=False)["metrics"]


def test_baseline_marks_rows_without_reference(checkpoints, tmp_path):
    path = tmp_path / "baseline.json"
    rows = [{"prompt": "The bridge", "output": "reopened"}, {"prompt": "The river"}]
    assert octavo.gate(checkpoints["llama"], path, rows, max_new_tokens=2, update=True)["passed"]
    assert [sample.labelled for sample in Baseline.read(path).samples] == [True, False]


def test_question_answering_gates_kl_and_f1_per_question(artifacts, tmp_path):
    rows = [*QUESTION_ROWS[:2], QUESTION_ROWS[2] | {"context": "The bridge reopened later. " * 90}]
    result = octavo.gate(artifacts["bert"], tmp_path / "baseline.json", rows, update=True)
    assert list(result["metrics"]) == ["kl", "exact_match", "f1"]
    samples = json.loads((tmp_path / "baseline.json").read_text())["samples"]
    assert [sample["predictions"] for sample in samples] == [2, 2, 4]
    assert all(sample["metrics"]["kl"] > 0 for sample in samples)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baseline": "absent.json"}, "--update"),
        ({"baseline": "notes.json"}, "not a baseline"),
        ({"baseline": "notes.json", "update": True}, "not a baseline"),
        ({"junit": "notes.json"}, "not a JUnit report"),
        ({"junit": "notes.json/gate.xml"}, "not a directory"),
        ({"data": ROWS[:2]}, "number of rows is 2, but 3"),
        ({"data": ROWS[::-1]}, "sample 0"),
        ({"max_new_tokens": 5}, "max_new_tokens is 5, but 4"),
        ({"tolerances": {"f1": 0.1}}, "kl, rouge1"),
        ({"tolerances": {"kl": float("nan")}}, "finite"),
        ({"tolerances": {"rouge1": 5}}, "fraction"),
    ],
)
def test_invalid_input_raises_input_error(options, message, artifacts, baseline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.json").write_text('{"notes": 1}')
    with pytest.raises(octavo.InputError, match=message):
        octavo.gate(artifacts["llama"], **{"baseline": baseline, "data": ROWS} | options)
    assert (tmp_path / "notes.json").read_text() == '{"notes": 1}'
