import json

import pytest
import torch

from octavo.errors import InputError
from octavo.mlperf import benchmarks
from octavo.mlperf.submission.plan import plan_submission, validate_directory_name
from octavo.mlperf.submission.system_description import OPTIONAL_FIELDS, REQUIRED_FIELDS, update_system_description


@pytest.fixture
def create_plan(tmp_path):
    def plan_float_model(benchmark, **options):
        options = {"system_type": None, "accuracy_target": None, "scenario": None} | options
        return plan_submission(benchmark, None, output_directory=tmp_path, submitter="us", system="box", **options)

    return plan_float_model


@pytest.mark.parametrize(
    ("benchmark", "options", "expected_directory", "expected_scenarios"),
    [
        (benchmarks.BERT, {}, "closed/us/results/box/bert-99", ("Offline", "SingleStream")),
        (benchmarks.BERT, {"accuracy_target": "99.9"}, "closed/us/results/box/bert-99.9", ("Offline", "SingleStream")),
        (benchmarks.BERT, {"scenario": "Server"}, "open/us/results/box/bert-99", ("Server",)),
        (benchmarks.LLAMA2_70B, {}, "closed/us/results/box/llama2-70b-99.9", ("Offline", "Server")),
        (benchmarks.LLAMA3_8B, {"scenario": "interactive"}, "closed/us/results/box/llama3.1-8b", ("Interactive",)),
        (benchmarks.LLAMA3_8B_EDGE, {}, "closed/us/results/box/llama3.1-8b-edge", ("Offline", "SingleStream")),
    ],
)
def test_plan_follows_round(benchmark, options, expected_directory, expected_scenarios, create_plan, tmp_path):
    plan = create_plan(benchmark, **options)
    assert plan.results_directory == tmp_path / expected_directory
    assert plan.scenarios == expected_scenarios


@pytest.mark.parametrize(
    ("benchmark", "options", "message"),
    [
        (benchmarks.GPTJ, {}, r"last round was v5\.0"),
        (benchmarks.BERT, {"system_type": "datacenter"}, "only for the system type edge"),
        (benchmarks.LLAMA2_70B, {"system_type": "edge"}, "only for the system type datacenter"),
        (benchmarks.LLAMA2_70B, {"accuracy_target": "99"}, r"one of: 99\.9;"),
        (benchmarks.LLAMA3_8B, {"accuracy_target": "99.9"}, "one of: 99;"),
    ],
)
def test_combination_outside_round_raises_input_error(benchmark, options, message, create_plan):
    with pytest.raises(InputError, match=message):
        create_plan(benchmark, **options)


@pytest.mark.parametrize("name", ["", "..", "a/b", "a b", "x" * 300])
def test_unsafe_directory_name_raises_input_error(name):
    with pytest.raises(InputError, match="submitter"):
        validate_directory_name("submitter", name)


def test_interactive_satisfies_required_server_scenario(create_plan):
    plan = create_plan(benchmarks.LLAMA3_8B)
    assert plan.list_missing_scenarios() == ["Offline", "Server"]
    (plan.results_directory / "Interactive").mkdir(parents=True)
    assert plan.list_missing_scenarios() == ["Offline"]


def test_system_description_lists_empty_fields_and_keeps_submitter_values(create_plan):
    plan = create_plan(benchmarks.BERT)
    empty_fields = update_system_description(plan, torch.device("cpu"))
    description = json.loads(plan.system_description_path.read_text())
    assert description.keys() == {*REQUIRED_FIELDS, *OPTIONAL_FIELDS}
    assert (description["system_type"], description["accelerators_per_node"]) == ("edge", "0")
    assert {"status", "cooling"} <= set(empty_fields)

    submitter_values = dict.fromkeys(empty_fields, "filled") | {"framework": "edited", "extra": "kept"}
    plan.system_description_path.write_text(json.dumps(description | submitter_values))
    assert update_system_description(create_plan(benchmarks.LLAMA3_8B), torch.device("cpu")) == []
    expected = description | submitter_values | {"system_type": "datacenter,edge"}
    assert json.loads(plan.system_description_path.read_text()) == expected
