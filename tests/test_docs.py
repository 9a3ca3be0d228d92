"""The manual's examples work as printed."""

import importlib.util
import itertools
import json
import re
import shlex
import shutil
import subprocess

import pytest
import yaml

import octavo
from octavo.cli import app
from octavo.data import SAMPLE_DIRECTORY, read_corpus
from octavo.language.registry import MODEL_TYPES, get_architecture
from octavo.mlperf.loadgen.logs import ACCURACY_LOG, write_accuracy_log
from octavo.quant.recipe import Recipe
from octavo.runtime.quantize import load_recipe
from tests import REPOSITORY, tiny
from tests.support import real

DOCS = REPOSITORY / "docs"
PAGES = ["../README.md", "../CONTRIBUTING.md", *sorted(page.name for page in DOCS.glob("*.md"))]
SHORT_RUN_OPTIONS = ["--duration=0.0001", "--max-new-tokens=2"]
EXTRA_OPTIONS = {
    "run": [*SHORT_RUN_OPTIONS, "--samples=2", "--calibration-samples=2"],
    "loadgen": SHORT_RUN_OPTIONS,
    "submission": SHORT_RUN_OPTIONS,
    "recover": ["--steps=2", "--refit=2"],
    "inspect": ["--samples=1"],
}
# These take a GPU or minutes, or never return, so only their arguments are parsed.
PARSED_COMMANDS = ("bench", "serve", "eval")
SHELL_COMMANDS = (".", "pip", "pytest", "curl", "cd", "git")
# The tiny checkpoint that replaces each model name.
MODEL_SUBSTITUTES = {"MODEL": "llama", real.SMOLLM2: "llama", real.BERT: "bert", "EleutherAI/gpt-j-6b": "gptj"}
ENCODER_SUBSTITUTES = {
    "dslim/bert-base-NER": "token-classification",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "sequence-classification",
    "sentence-transformers/all-MiniLM-L6-v2": "sentence-embedding",
}
DATA_SUBSTITUTES = {
    "cnn_eval.json": "articles.jsonl",
    "cnn_dailymail_calibration.json": "articles.jsonl",
    "dev-v1.1.json": "questions.jsonl",
}


def list_examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def example_inputs(checkpoints, artifacts, tmp_path_factory):
    """A directory with a small substitute for each model and file that the examples read."""
    directory = tmp_path_factory.mktemp("manual")
    for name, sample_file in DATA_SUBSTITUTES.items():
        rows = [json.loads(line) for line in (SAMPLE_DIRECTORY / sample_file).read_text().splitlines()[:4]]
        rows = [row | {"input": row["input"][:200]} if "input" in row else row for row in rows]
        (directory / name).write_text(json.dumps(rows))
    for name in ("wiki.test.raw", "wiki.train.raw"):
        (directory / name).write_text(read_corpus(SAMPLE_DIRECTORY / "articles.jsonl"))
    (directory / "bert_calibration_features.txt").write_text("0\n2\n")
    write_accuracy_log(directory / ACCURACY_LOG, [(9).to_bytes(8, "little")] * 4)
    for name, architecture in MODEL_SUBSTITUTES.items():
        shutil.copytree(checkpoints[architecture], directory / name)
        (directory / name / "chat_template.jinja").write_text("{{ messages[0].content }}")
    for name, head in ENCODER_SUBSTITUTES.items():
        tiny.save_encoder(head, directory / name)
    shutil.copytree(artifacts["bert"], directory / "bert-int8")
    for name, recipe in {"int8": "default", "folded": "folded", "nvfp4": "nvfp4"}.items():
        octavo.calibrate(
            directory / "MODEL", directory / name, calibration="sample", calibration_samples=2, recipe=recipe
        )
    return directory


def run_octavo_command(words, capsys):
    _, command, *arguments = itertools.dropwhile(lambda word: word != "octavo", words)
    capsys.readouterr()
    status = app([command, *arguments, *EXTRA_OPTIONS.get(command, ()), "--json"], standalone_mode=False)
    if status:
        # A submission on a few samples, or a performance run this short, is invalid, and must say why.
        assert command == "submission" or "performance" in arguments, words
        assert json.loads(capsys.readouterr().out)["problems"], words


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if list_examples(page, "sh")])
def test_shell_examples_run(page, example_inputs, tmp_path, monkeypatch, capsys):
    text = "".join(list_examples(page, "sh")).replace("\\\n", "").replace("$MODEL", "MODEL")
    text = text.replace("actual.safetensors", "expected.safetensors")
    output_names = re.findall(r"(?:--out|calibrate_\w+\.sh) (\S+)", text)
    shutil.copytree(example_inputs, tmp_path, ignore=shutil.ignore_patterns(*output_names), dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for command in PARSED_COMMANDS:
        monkeypatch.setitem(vars(octavo), command, lambda **options: {})
    for line in text.splitlines():
        words = shlex.split(line, comments=True)
        if not words or words[0].startswith("MODEL=") or words[0] in SHELL_COMMANDS:
            continue
        if words[0] in ("octavo", "torchrun"):
            run_octavo_command(words, capsys)
        elif words[0].startswith("scripts/calibrate"):
            subprocess.run([REPOSITORY / words[0], *words[1:]], check=True)
        elif words[:2] == ["python", "-m"]:
            assert importlib.util.find_spec(words[2])
        else:
            assert (REPOSITORY / words[words[0] == "python"]).is_file()


@pytest.mark.slow
@pytest.mark.parametrize(("page", "expected_output"), [("python.md", "Paris"), ("generators.md", "length")])
def test_python_examples_run(page, expected_output, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for example in list_examples(page, "python"):
        exec(example, {})
    assert expected_output in capsys.readouterr().out


@pytest.mark.parametrize("page", [*PAGES, "../CHANGELOG.md"])
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", (DOCS / page).read_text()):
        target = (DOCS / page).parent / file if file else DOCS / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], file


def test_documented_recipe_defaults_match_the_code():
    default_recipe, *other_recipes = [
        Recipe.parse(yaml.safe_load(text)) for text in list_examples("recipes.md", "yaml")
    ]
    assert default_recipe == Recipe()
    assert Recipe() not in other_recipes


@pytest.mark.parametrize("page", ["recipes.md", "accuracy.md"])
def test_every_shipped_recipe_is_documented(page):
    for architecture in map(get_architecture, MODEL_TYPES):
        for name in architecture.list_recipes():
            assert isinstance(load_recipe(architecture, name), Recipe)
            assert f"`{name}`" in (DOCS / page).read_text()


def test_every_command_is_documented():
    for command in app.registered_commands:
        assert f"| `{command.callback.__name__} " in (DOCS / "usage.md").read_text()
