"""Unusual text works, and input far beyond real use is rejected at once, in little memory."""

import json
import resource
from pathlib import Path

import psutil
import pytest

import octavo

TEXTS = ["🙂🎉👩‍👩‍👧", "東京は日本の首都です。", "مرحبا بالعالم", "\x00\x1b[31m<b>[bold]", "x" * 1500]
MEMORY_BUDGET_BYTES = 400 << 20
OVERSIZED_BYTES = 3 * 10**9
# Each level refers twice to the level before it, so the document expands to 2**40 values.
ALIAS_LEVELS = "".join(f"a{level + 1}: &a{level + 1} [*a{level}, *a{level}]\n" for level in range(40))
EXPONENTIAL_YAML = f"a0: &a0 [x, x]\n{ALIAS_LEVELS}linear: *a40"
DEEP_CONFIG = json.dumps({"model_type": "llama", "num_hidden_layers": 10**9})


def test_unusual_prompts_have_completions_that_continue_them(artifacts):
    model = octavo.load(artifacts["llama"])
    prompts = ["", " ", *TEXTS]
    outputs = model.generate(prompts, max_new_tokens=3, min_new_tokens=3)["outputs"]
    for prompt, output in zip(prompts, outputs, strict=True):
        assert len(output["tokens"]) == 3
        tokens = [*model.tokenize(prompt), *output["tokens"]]
        assert prompt + output["text"] == model.checkpoint.tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.mark.slow
def test_unusual_passages_are_calibrated_on_and_scored_as_in_isolation(checkpoints, tmp_path):
    contexts = ["", *TEXTS, "\u200b", "word " * 2000]
    rows = [{"context": context, "question": f"{context[:9000]}?", "output": "a"} for context in contexts]
    octavo.calibrate(checkpoints["bert"], tmp_path / "int8", calibration=rows, calibration_samples=8)
    model = octavo.load(tmp_path / "int8", device="cpu")
    together = octavo.loadgen(model, tmp_path / "together", data=rows)
    halves = [octavo.loadgen(model, tmp_path / str(index), data=rows[index::2]) for index in range(2)]
    assert together["valid"]
    assert together["samples"] == sum(half["samples"] for half in halves) > len(rows)
    assert together["f1"] == pytest.approx(sum(half["f1"] for half in halves) / 2)


def write_file(name, content="", size=0):
    """Write `content`, extended to a sparse file of `size` bytes."""
    with Path(name).open("w") as file:
        file.write(content)
        file.truncate(size or len(content))
    return Path(name).resolve()


def calibrate(model, calibration="sample", **options):
    octavo.calibrate(model, "out", calibration=calibration, **options)


OVERSIZED_INPUTS = [
    (lambda model: calibrate(model, write_file("a.json", size=OVERSIZED_BYTES)), "2,000 MB"),
    (lambda model: calibrate(model, write_file("a.csv", size=OVERSIZED_BYTES)), "2,000 MB"),
    (lambda model: calibrate(model, write_file("a.pkl", size=OVERSIZED_BYTES)), "2,000 MB"),
    (lambda model: calibrate(model, write_file("a.jsonl", "{}\n" * 9, OVERSIZED_BYTES)), "line 10 of"),
    (lambda model: calibrate(model, write_file("a.json", "[" * 10**6)), "nested too deeply"),
    (lambda model: calibrate(model, write_file("a.json", f"[{'9' * 10**6}]")), "not valid JSON"),
    (lambda model: calibrate(model, [{"input": "a " * 10**7}]), "2,000,000"),
    (lambda model: calibrate(model, ["a \ud83d"]), "surrogate"),
    (lambda model: calibrate(model, recipe="/dev/zero"), "1 MB"),
    (lambda model: calibrate(model, recipe=write_file("a.yaml", "[" * 10**5)), "16 levels"),
    (lambda model: calibrate(model, recipe=write_file("a.yaml", EXPONENTIAL_YAML)), "50,000 values"),
    (lambda model: calibrate(model, recipe=write_file("a.yaml", "linear: &a [*a]")), "50,000 values"),
    (lambda model: octavo.loadgen(model, "out", data="sample", user_conf=write_file("a", "a." * 10**6)), "line 1 of"),
    (lambda model: octavo.perplexity(model, write_file("a.txt", size=OVERSIZED_BYTES)), "50,000,000 characters"),
    (lambda model: model.generate("a " * 10**7), "2,000,000"),
    (lambda model: model.generate("a " * 10**5), r"context length \(4096\)"),
    (lambda model: model.generate("a", max_new_tokens=10**12), "max_new_tokens"),
    (lambda model: octavo.load(write_file("config.json", DEEP_CONFIG).parent), "1,?024"),
]


@pytest.fixture(scope="module")
def model(checkpoints):
    model = octavo.load(checkpoints["llama"], device="cpu")
    model.generate("The", max_new_tokens=1)
    return model


@pytest.fixture
def memory_limit(model):
    previous_limits = resource.getrlimit(resource.RLIMIT_DATA)
    soft_limit = psutil.Process().memory_info().data + MEMORY_BUDGET_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (soft_limit, previous_limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, previous_limits)


@pytest.mark.parametrize(("call", "message"), OVERSIZED_INPUTS)
def test_oversized_input_raises_input_error_in_little_memory(call, message, model, memory_limit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(octavo.InputError, match=message) as error_info:
        call(model)
    assert len(str(error_info.value)) < 500


def test_first_rows_of_a_file_are_read_without_the_rest(model, memory_limit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write_file("huge.jsonl", (json.dumps({"text": "The town has a mill. " * 20}) + "\n") * 2000, size=10**11)
    assert octavo.perplexity(model, path, window=32, windows=2)["windows"] == 2
