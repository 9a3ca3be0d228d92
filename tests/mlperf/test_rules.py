import pytest

from octavo.mlperf import benchmarks
from octavo.mlperf.loadgen.settings import LoadGenSettings
from octavo.mlperf.rules import list_model_deviations, list_scenario_deviations, list_setting_deviations
from octavo.quant.artifact.artifact import Artifact
from octavo.quant.qparams import QParams

ALL_BENCHMARKS = [
    benchmarks.BERT,
    benchmarks.GPTJ,
    benchmarks.LLAMA2_70B,
    benchmarks.LLAMA3_8B,
    benchmarks.LLAMA3_8B_EDGE,
]


def list_deviations(scenario, benchmark=benchmarks.LLAMA3_8B, **overrides):
    settings = LoadGenSettings(benchmark, scenario, overrides=overrides)
    return list_setting_deviations(settings.fit_to_samples(benchmark.sample_count))


@pytest.mark.parametrize("benchmark", ALL_BENCHMARKS, ids=lambda benchmark: benchmark.name)
def test_benchmark_table_agrees_with_loadgen_and_defaults_follow_rules(benchmark):
    for scenario in benchmark.scenarios:
        built_in = LoadGenSettings(benchmark, scenario).compute_effective_values()
        assert built_in["performance_sample_count_override"] == benchmark.sample_count
        assert built_in["use_token_latencies"] == benchmark.uses_token_latencies
        assert list_deviations(scenario, benchmark) == []


def test_loadgen_has_seeds_of_targeted_round():
    built_in = LoadGenSettings(benchmarks.BERT, "Offline").compute_effective_values()
    assert (benchmarks.ROUND, built_in["qsl_rng_seed"]) == ("v6.1", 2085463073848966840)


@pytest.mark.parametrize(
    ("scenario", "key", "value"),
    [
        ("Offline", "performance_sample_count_override", 1),
        ("Offline", "use_token_latencies", 0),
        ("Offline", "min_query_count", 100),
        ("Offline", "min_duration", 599_000),
        ("Offline", "sample_concatenate_permutation", 0),
        ("Offline", "performance_issue_same", 1),
        ("Offline", "infer_token_latencies", 1),
        ("Server", "max_query_count", 10),
        ("Server", "max_duration", 1000),
        ("Server", "ttft_latency", 9000),
        ("Server", "target_latency", 9000),
        ("Server", "max_async_queries", 2),
        ("Interactive", "tpot_latency", 100),
        ("SingleStream", "target_latency_percentile", 50),
    ],
)
def test_setting_that_departs_from_rules_is_listed(scenario, key, value):
    assert any(key in deviation for deviation in list_deviations(scenario, **{key: value}))


@pytest.mark.parametrize(
    ("scenario", "key", "value"),
    [
        ("Offline", "target_qps", 50),
        ("Offline", "min_duration", 1_200_000),
        ("Offline", "min_query_count", 26_736),
        ("Offline", "performance_sample_count_override", 0),
        ("Offline", "ttft_latency", 9000),
        ("Server", "ttft_latency", 2000),
        ("Server", "target_latency_percentile", 99),
        ("SingleStream", "target_latency", 3.5),
    ],
)
def test_permitted_or_ineffective_setting_is_not_listed(scenario, key, value):
    assert list_deviations(scenario, **{key: value}) == []


def test_benchmark_or_scenario_outside_round_is_listed():
    assert "last round was v5.0" in list_scenario_deviations(benchmarks.GPTJ, "Offline")[0]
    assert "no Server scenario" in list_scenario_deviations(benchmarks.BERT, "Server")[0]
    assert list_scenario_deviations(benchmarks.LLAMA3_8B, "Interactive") == []


@pytest.mark.parametrize(
    ("provenance", "expected"),
    [
        ({"calibration": "cnn_dailymail_calibration.json"}, None),
        ({"calibration": "train", "calibration_ids_hash": benchmarks.LLAMA3_8B.calibration_list_hashes[0]}, None),
        ({"calibration": "train", "calibration_ids_hash": benchmarks.BERT.calibration_list_hashes[0]}, "on train"),
        ({"calibration": "sample"}, "calibrated on sample"),
        ({}, "calibrated on unknown data"),
        ({"calibration": "cnn_dailymail_calibration.json", "retrained": True}, "retrained"),
    ],
)
def test_closed_division_needs_mlperf_calibration_set_and_no_retraining(provenance, expected):
    deviations = list_model_deviations(benchmarks.LLAMA3_8B, Artifact({}, QParams(), {}, provenance))
    if expected is None:
        assert deviations == []
    else:
        assert len(deviations) == 1
        assert expected in deviations[0]
