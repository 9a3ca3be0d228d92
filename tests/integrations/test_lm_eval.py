"""The lm-eval adapter gives the responses of lm-eval's `hf` backend."""

import json

import pytest

import octavo
from octavo.data import SAMPLE_DIRECTORY
from tests import tiny
from tests.support.lm_eval_tasks import TASK_NAMES, assert_same_responses, evaluate_tasks, write_tasks

pytest.importorskip("lm_eval")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def task_directory(tmp_path_factory):
    lines = (SAMPLE_DIRECTORY / "articles.jsonl").read_text().splitlines()[:5]
    return write_tasks(tmp_path_factory.mktemp("tasks"), [json.loads(line)["input"][:500] for line in lines])


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Its context is short, so that contexts are truncated and documents take several windows."""
    return tiny.save_checkpoint(tiny.build_model("gptj", n_positions=40), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def expected_report(checkpoint, task_directory):
    from lm_eval.models.huggingface import HFLM

    return evaluate_tasks(HFLM(str(checkpoint), device="cpu", dtype="float32"), task_directory)


def test_float_responses_match_the_hf_backend(checkpoint, task_directory, expected_report):
    from octavo.integrations.lm_eval import OctavoLM

    report = evaluate_tasks(OctavoLM(octavo.load(checkpoint, dtype="float32")), task_directory)
    assert_same_responses(report, expected_report)


def test_generation_stops_at_a_special_token_in_until(checkpoint):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    from octavo.integrations.lm_eval import OctavoLM

    model = octavo.load(checkpoint, dtype="float32")
    tokenizer = model.checkpoint.tokenizer
    (completion,) = model.generate("The town", max_new_tokens=8)["outputs"]
    tokens = completion["tokens"]
    stop_index = next(index for index, token in enumerate(tokens) if token != tokens[0])
    tokenizer.add_tokens([tokenizer.convert_ids_to_tokens(tokens[stop_index])], special_tokens=True)
    options = {"until": [tokenizer.decode(tokens[stop_index])], "max_gen_toks": 8}
    requests = [Instance("generate_until", {}, ("The town", options), 0)]

    expected = HFLM(str(checkpoint), tokenizer=tokenizer, device="cpu", dtype="float32").generate_until(requests)
    assert expected == [tokenizer.decode(tokens[:stop_index])]
    assert expected != [tokenizer.decode(tokens, skip_special_tokens=True)]
    assert OctavoLM(model).generate_until(requests) == expected


def test_eval_reports_the_artifact_beside_float(checkpoint, task_directory, expected_report, tmp_path):
    octavo.calibrate(checkpoint, tmp_path, calibration="sample", calibration_samples=4)
    result = octavo.eval(
        tmp_path, ",".join(TASK_NAMES), include_path=task_directory, against=checkpoint, dtype="float32"
    )
    expected_bits = expected_report["results"]["local_perplexity"]["bits_per_byte,none"]
    float_bits = result["against"]["results"]["local_perplexity"]["bits_per_byte,none"]
    int8_bits = result["results"]["local_perplexity"]["bits_per_byte,none"]
    assert float_bits == pytest.approx(expected_bits, rel=1e-5)
    assert int8_bits == pytest.approx(expected_bits, rel=0.01)
    assert int8_bits != float_bits
    assert json.loads(json.dumps(result))["qlevel"] == 4


def test_unknown_task_raises_input_error_before_the_model_loads(task_directory):
    with pytest.raises(octavo.InputError, match="no task named 'local_choise'"):
        octavo.eval("./no such model", "local_choise", include_path=task_directory)
