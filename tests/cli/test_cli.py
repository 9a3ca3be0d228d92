"""The command line's contract: its tables, JSON, messages and exit statuses."""

import inspect
import json
import os
import signal
import subprocess
import sys

import pytest

import octavo
from octavo.cli import app
from tests import FIXTURES, REPOSITORY

RELEASED_KEYS = json.loads((FIXTURES / "release_0_3_0" / "json_keys.json").read_text())
DATA = "--data sample --samples 2 --max-new-tokens 3"
# For each command in RELEASED_KEYS, its arguments. tests/perf covers `bench`.
COMMAND_LINES = {
    "calibrate": "{checkpoint} --out out --calibration sample --calibration-samples 2",
    "export": "{artifact} --out out",
    "export --qlevel 3": "{artifact} --out out --tokens 8 --sequences 1 --context 64",
    "generate": "{artifact} town --max-new-tokens 2",
    "perplexity": "{artifact} --data sample --against {checkpoint} --windows 1 --window 64",
    "inspect": "{artifact} --samples 1 --out out.html",
    "mix": "{artifact} --megabytes 9 --samples 1 --out out.yaml",
    "recover": "{artifact} --out out --data sample --steps 1 --refit 2 --window 32",
    "loadgen": f"{{artifact}} --out out {DATA}",
    "loadgen --mode performance": f"{{artifact}} --out out --duration 0.05 {DATA}",
    "loadgen --shard": f"0 {{artifact}} --out out --shards 2 {DATA}",
    "submission": f"{{artifact}} --out out --scenario Offline --duration 0.05 {DATA}",
    "run": f"{{checkpoint}} --out out --duration 0.05 --calibration-samples 2 {DATA}",
}


def list_key_paths(value, prefix=""):
    if isinstance(value, list) and value:
        return list_key_paths(value[0], prefix)
    if not isinstance(value, dict):
        return []
    return [path for key, item in value.items() for path in (prefix + key, *list_key_paths(item, f"{prefix}{key}."))]


def assert_has_released_keys(command, output):
    expected = set(RELEASED_KEYS[command])
    if "NLTK_DATA" not in os.environ:  # these metrics need Punkt
        expected = {path for path in expected if not path.endswith(("rougeLsum", "gen_len"))}
    assert expected <= set(list_key_paths(json.loads(output.stdout))), output.stderr


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMAND_LINES)
def test_json_keeps_the_keys_of_release_0_3_0(command, run_cli, checkpoints, artifacts, tmp_path, monkeypatch):
    if command == "submission" and "NLTK_DATA" not in os.environ:
        pytest.skip("a submission needs Punkt")
    monkeypatch.chdir(tmp_path)
    arguments = COMMAND_LINES[command].format(checkpoint=checkpoints["llama"], artifact=artifacts["llama"])
    assert_has_released_keys(command, run_cli(*command.split(), *arguments.split(), "--json"))


def test_score_keeps_the_keys_of_release_0_3_0(run_cli, artifacts, tmp_path):
    run_cli("loadgen", artifacts["llama"], "--out", tmp_path, *DATA.split())
    options = ["--benchmark", "llama3.1-8b", "--tokenizer", artifacts["llama"], "--data", "sample", "--samples", 2]
    assert_has_released_keys("score", run_cli("score", tmp_path, *options, "--json"))


def test_dump_exits_1_on_a_difference(run_cli, artifacts, tmp_path):
    dump = ["dump", artifacts["llama"], "The town"]
    assert run_cli(*dump, "--out", tmp_path / "dump", "--dtype", "float32").status == 0
    same = run_cli(*dump, "--against", tmp_path / "dump", "--dtype", "float32", "--json")
    assert same.status == 0
    assert_has_released_keys("dump", same)
    assert run_cli(*dump, "--against", tmp_path / "dump", "--dtype", "bfloat16", "--tolerance", 1e-9).status == 1


@pytest.mark.parametrize("command", app.registered_commands, ids=lambda command: command.callback.__name__)
def test_cli_options_and_defaults_match_the_api(command):
    name = command.callback.__name__
    api_parameters = inspect.signature(getattr(octavo, name)).parameters
    cli_parameters = dict(inspect.signature(command.callback).parameters)
    del cli_parameters["as_json"]
    assert cli_parameters.keys() <= api_parameters.keys()
    for parameter in cli_parameters.values():
        api_default = api_parameters[parameter.name].default
        assert parameter.default == (None if api_default == () else api_default), parameter.name
    assert name in dir(octavo)


@pytest.mark.slow
def test_run_prints_a_table_and_exits_1_on_a_fail(run_cli, checkpoints, tmp_path, monkeypatch):
    arguments = COMMAND_LINES["run"].format(checkpoint=checkpoints["llama"]).split()
    monkeypatch.chdir(tmp_path)
    output = run_cli("run", *arguments)
    assert output.status == 0
    assert all(text in output.stdout for text in ("inconclusive", "qlevel 4", "rouge1", "tokens/s", "template"))
    assert "\x1b" not in output.stdout + output.stderr
    assert "\r" not in output.stderr

    failed_result = json.loads((tmp_path / "out" / "result.json").read_text()) | {"verdict": "fail"}
    monkeypatch.setattr("octavo.workflow.run.run", lambda **options: failed_result)
    assert run_cli("run", *arguments).status == 1


def test_inspect_prints_each_layer_and_needs_overwrite(run_cli, artifacts, tmp_path):
    arguments = ["inspect", artifacts["llama"], "--samples", 1, "--out", tmp_path / "report.html"]
    assert "model.layers.1.mlp.down_proj" in run_cli(*arguments).stdout
    assert run_cli(*arguments).status == 2
    assert run_cli(*arguments, "--overwrite").status == 0


def test_generated_text_is_printed_without_markup_or_control_codes(run_cli, monkeypatch):
    result = {"outputs": [{"text": "[bold]東京\x1b[31m"}], "qlevel": None, "device": "cpu"}
    monkeypatch.setattr("octavo.workflow.generate.generate", lambda **options: result)
    assert run_cli("generate", "model", "prompt").stdout == "[bold]東京\ufffd[31m\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run {llama} --data {inputs}/absent.json", "absent.json"),
        ("run {llama} --data {inputs}/empty.jsonl", "empty.jsonl"),
        ("run {llama} --data sample --calibration {inputs}/empty.jsonl", "empty.jsonl"),
        ("run {llama} --data sample --recipe {inputs}/typo.yaml", "did you mean 'smoothing'"),
        ("run {llama} --data sample --recipe quick", "best, default"),
        ("run {llama} --data sample --benchmark bert", "gptj"),
        ("run {llama} --data sample --samples 0", "samples"),
        ("run {llama} --data sample --duration inf", "duration"),
        ("run {llama} --data sample --column input", "FIELD=NAME"),
        ("run {llama} --data {inputs}/escape.csv", "escape.csv"),
        ("run {llama}", "--data"),
        ("run {inputs}/absent --data sample", "absent"),
        ("calibrate {inputs} --calibration sample", "config.json"),
        ("loadgen {bert} --data sample --scenario Interactive", "Interactive"),
        ("loadgen {bert} --data sample --qlevel 2", "float model"),
        ("loadgen {bert} --data sample --device tpu", "cpu, cuda"),
        ("loadgen {bert} --data sample --mode performance --target-qps nan", "target_qps"),
    ],
)
def test_invalid_input_gives_one_message_and_status_2(arguments, cause, run_cli, checkpoints, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (tmp_path / "empty.jsonl").write_text("\n")
    (tmp_path / "typo.yaml").write_text("linear: {smothing: 1}")
    (tmp_path / "escape.csv").write_text("\x1b[31mred,other\na,b\n")
    words = [word.format(inputs=tmp_path, **checkpoints) for word in arguments.split()]
    output = run_cli(*words, "--out", tmp_path / "new" / "out")
    assert (output.status, output.stdout) == (2, "")
    assert output.stderr.count("error: ") == 1
    assert cause in output.stderr.splitlines()[-1]
    assert "\x1b" not in output.stderr
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("command", ["run", "calibrate", "loadgen"])
def test_non_empty_output_directory_needs_overwrite(command, run_cli, checkpoints, tmp_path):
    (tmp_path / "notes.txt").write_text("notes")
    output = run_cli(command, checkpoints["bert"], "--out", tmp_path)
    assert output.status == 2
    assert "--overwrite" in output.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("fault", "expected_status"), [(lambda: 1 / 0, 3), (lambda: signal.raise_signal(signal.SIGTERM), 143)]
)
def test_crash_or_signal_is_not_reported_as_a_failed_check(fault, expected_status, run_cli, monkeypatch):
    monkeypatch.setattr("octavo.workflow.generate.generate", lambda **options: fault())
    assert run_cli("generate", "model", "prompt").status == expected_status


def test_version_and_help(run_cli):
    assert run_cli("--version").stdout == f"octavo {octavo.__version__}\n"
    assert "nvfp4" in run_cli("calibrate", "--help").stdout


def list_imported_modules(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "octavo", *map(str, arguments)]
    process = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}


def test_help_does_not_import_torch():
    modules = list_imported_modules("--help")
    assert "typer" in modules
    assert "torch" not in modules


@pytest.mark.slow
def test_generate_imports_no_data_or_scoring_library(artifacts):
    modules = list_imported_modules("generate", artifacts["llama"], "The", "--max-new-tokens", 2)
    assert "torch" in modules
    assert not modules & {"datasets", "pandas", "nltk", "rouge_score", "evaluate", "mlperf_loadgen"}
