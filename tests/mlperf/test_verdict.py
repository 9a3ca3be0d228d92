import numpy as np
import pytest
from scipy import stats

from octavo.mlperf import benchmarks
from octavo.mlperf.metrics.scores import Scores, aggregate_scores
from octavo.mlperf.verdict import check_mlperf_targets, compute_verdict, list_missed_bounds

SIMULATED_RUN_COUNT = 2100


def create_scores(**per_sample):
    return Scores({}, per_sample, [], [])


def create_uniform_scores(benchmark, values, **changes):
    return create_scores(**dict.fromkeys(benchmark.gated_metrics, values) | changes)


def draw_binary_scores(rng, sample_count):
    """Two models that answer each question correctly with the same probability, independently."""
    return 100.0 * (rng.random((2, sample_count)) < rng.uniform(0.3, 0.9))


def draw_continuous_scores(rng, sample_count):
    """Two models with a shared difficulty per sample, and independent, skewed noise."""
    return rng.gamma(4, 5, sample_count) + rng.gamma(2, 5, (2, sample_count))


@pytest.mark.parametrize(
    ("sample_count", "lost_count", "expected_tiers"),
    [
        (10_000, 0, ("pass", "pass")),
        (10_000, 50, ("pass", "fail")),
        (10_000, 100, ("inconclusive", "fail")),
        (10_000, 150, ("fail", "fail")),
        (50, 0, ("inconclusive", "inconclusive")),
        (5, 5, ("inconclusive", "inconclusive")),
        (20, 10, ("fail", "fail")),
        (20, 20, ("fail", "fail")),
    ],
)
def test_verdict_depends_on_loss_and_sample_count(sample_count, lost_count, expected_tiers):
    quantized = [0] * lost_count + [100] * (sample_count - lost_count)
    result = compute_verdict(benchmarks.BERT, create_scores(f1=[100] * sample_count), create_scores(f1=quantized))
    assert tuple(result["tiers"].values()) == expected_tiers
    assert result["recovery"]["f1"] == pytest.approx(1 - lost_count / sample_count)
    assert bool(result["verdict_reasons"]) == (result["verdict"] != "pass")


def test_unlabelled_rows_do_not_count_as_samples():
    scores = aggregate_scores({"accuracy": [100] * 400}, ["yes"] * 400, ["yes"] * 2 + [None] * 398)
    result = compute_verdict(benchmarks.SEQUENCE_CLASSIFICATION, scores, scores)
    assert (result["verdict"], result["intervals"]) == ("inconclusive", {"accuracy": None})


def test_interval_matches_scipy_paired_t_test():
    baseline, quantized = draw_continuous_scores(np.random.default_rng(0), 200)
    expected = 1 + np.array(stats.ttest_rel(quantized, baseline).confidence_interval(0.99)) / baseline.mean()
    result = compute_verdict(benchmarks.BERT, create_scores(f1=baseline), create_scores(f1=quantized))
    assert result["intervals"]["f1"] == pytest.approx(expected)


@pytest.mark.parametrize("draw_scores", [draw_binary_scores, draw_continuous_scores])
@pytest.mark.parametrize("benchmark", [benchmarks.BERT, benchmarks.LLAMA3_8B], ids=lambda benchmark: benchmark.name)
def test_equally_good_models_fail_in_no_more_than_one_percent_of_runs(benchmark, draw_scores):
    rng = np.random.default_rng(0)
    failure_count = 0
    for _ in range(SIMULATED_RUN_COUNT):
        sample_count = rng.integers(10, 31)
        pairs = {metric: draw_scores(rng, sample_count) for metric in benchmark.gated_metrics}
        baseline = create_scores(**{metric: pair[0] for metric, pair in pairs.items()})
        quantized = create_scores(**{metric: pair[1] for metric, pair in pairs.items()})
        if compute_verdict(benchmark, baseline, quantized)["verdict"] == "fail":
            failure_count += 1
    assert failure_count <= 0.01 * SIMULATED_RUN_COUNT


@pytest.mark.parametrize("seed", range(5))
def test_model_that_loses_half_its_score_fails_on_30_samples(seed):
    baseline, quantized = draw_continuous_scores(np.random.default_rng(seed), 30)
    benchmark = benchmarks.LLAMA3_8B
    result = compute_verdict(
        benchmark,
        create_uniform_scores(benchmark, baseline),
        create_uniform_scores(benchmark, baseline, rouge1=quantized / 2),
    )
    assert result["verdict"] == "fail"
    assert "the interval of rouge1 is outside its bounds" in result["verdict_reasons"]


@pytest.mark.parametrize(
    ("benchmark", "length_ratio", "expected"),
    [(benchmarks.GPTJ, 0.8, "fail"), (benchmarks.GPTJ, 1.3, "pass"), (benchmarks.LLAMA3_8B, 1.3, "fail")],
)
def test_verdict_bounds_output_length(benchmark, length_ratio, expected):
    values = np.random.default_rng(0).uniform(10, 50, 2000)
    quantized = create_uniform_scores(benchmark, values, gen_len=values * length_ratio)
    assert compute_verdict(benchmark, create_uniform_scores(benchmark, values), quantized)["verdict"] == expected


@pytest.mark.parametrize(("length_ratio", "expected"), [(1, "inconclusive"), (2, "fail")])
def test_verdict_without_gated_metric_cannot_pass(length_ratio, expected):
    values = np.full(10_000, 30.0)
    metrics = dict.fromkeys(("rouge1", "rouge2", "rougeL"), values)
    baseline = create_scores(**metrics, tokens_per_sample=values)
    quantized = create_scores(**metrics, tokens_per_sample=values * length_ratio)
    result = compute_verdict(benchmarks.LLAMA3_8B, baseline, quantized)
    assert set(result["tiers"].values()) == {expected}
    assert "the gated metric rougeLsum was not computed" in result["verdict_reasons"]


def test_verdict_with_problems_cannot_pass():
    scores = create_scores(f1=[100] * 1000)
    result = compute_verdict(benchmarks.BERT, scores, scores, problems=["the run is invalid"])
    assert result["verdict"] == "inconclusive"
    assert result["verdict_reasons"] == ["the run is invalid"]


@pytest.mark.parametrize("quantized_score", [0, 50])
def test_zero_baseline_has_no_recovery(quantized_score):
    result = compute_verdict(benchmarks.BERT, create_scores(f1=[0] * 500), create_scores(f1=[quantized_score] * 500))
    assert result["recovery"] == {"f1": None}
    assert result["intervals"] == {"f1": None}
    assert result["verdict"] == "inconclusive"


@pytest.mark.parametrize(("recovery", "noise", "expected"), [(1, 5, "pass"), (1, 0, "pass"), (0.98, 5, "fail")])
def test_samples_needed_is_where_the_verdict_is_decided(recovery, noise, expected):
    def compute_verdict_for(sample_count):
        baseline = np.full(sample_count, 50.0)
        quantized = recovery * baseline + np.resize([noise, -noise], sample_count)
        return compute_verdict(benchmarks.BERT, create_scores(f1=baseline), create_scores(f1=quantized))

    result = compute_verdict_for(40)
    samples_needed = result["samples_needed"]
    assert f"about {samples_needed:,} samples" in result["verdict_reasons"][-1]
    assert compute_verdict_for(samples_needed * 9 // 20 * 2)["verdict"] == "inconclusive"
    decided = compute_verdict_for(samples_needed + 10)
    assert (decided["verdict"], decided["samples_needed"]) == (expected, None)


def test_mlperf_targets_need_full_data_set_and_all_gated_metrics():
    assert check_mlperf_targets(benchmarks.BERT, {"f1": 89.97}, 10_833) == {"99": "pass", "99.9": "fail"}
    assert check_mlperf_targets(benchmarks.BERT, {"f1": 89.96}, 10_833)["99"] == "fail"
    assert check_mlperf_targets(benchmarks.BERT, {"f1": 99.0}, 500) is None
    assert check_mlperf_targets(benchmarks.GPTJ, benchmarks.GPTJ.reference_scores, 13_368) is None


@pytest.mark.parametrize(
    ("gen_len", "expected"),
    [
        (2_746_001, ["gen_len is 2746001, below the minimum of 2746001.7"]),
        (2_746_002, []),
        (3_356_224, []),
        (3_356_225, ["gen_len is 3356225, above the maximum of 3356224.3"]),
    ],
)
def test_missed_bounds_name_metric_and_limit(gen_len, expected):
    metrics = {"rouge1": 38.67, "rouge2": 15.96, "rougeL": 24.4, "rougeLsum": 35.77, "gen_len": gen_len}
    assert list_missed_bounds(benchmarks.LLAMA3_8B_EDGE, metrics, "99") == expected
