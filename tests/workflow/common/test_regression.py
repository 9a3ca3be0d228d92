import numpy as np
import pytest
from scipy import stats

from octavo.workflow.common.regression import compare_with_baseline
from tests.support.baselines import create_baseline, replace_values


def compare_values(metric, baseline_values, values, tolerances=None, **sample_fields):
    baseline = create_baseline(metric, baseline_values, **sample_fields)
    return compare_with_baseline(replace_values(baseline, metric, values), baseline, tolerances or {})[metric]


def test_p_values_match_scipy_paired_t_test():
    before, after = np.random.default_rng(0).uniform(1, 50, (2, 20))
    expected = stats.ttest_rel(after, before, alternative="less").pvalue
    assert compare_values("f1", before, after)["p_value"] == pytest.approx(expected)
    expected = stats.ttest_rel(np.log(after), np.log(before), alternative="greater").pvalue
    assert compare_values("kl", before, after)["p_value"] == pytest.approx(expected, rel=1e-4)


def test_equally_good_outputs_rarely_fail():
    rng = np.random.default_rng(0)
    trials = rng.gamma(4, 5, (500, 1, 12)) + rng.gamma(2, 5, (500, 2, 12))
    assert sum(not compare_values("rouge1", before, after)["passed"] for before, after in trials) <= 10


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ([100] * 19 + [0], {"margin": 0.5}, True),
        ([100] * 19 + [0], {"margin": 2}, False),
        ([100] * 19 + [0], {"margin": 2, "tolerances": {"f1": 0.06}}, True),
        ([99] * 20, {}, False),
        ([99.9] * 20, {}, True),
        ([100, 0], {}, False),
        ([0], {}, False),
    ],
)
def test_score_fails_beyond_tolerance_unless_rounding_can_explain_it(values, options, expected):
    assert compare_values("f1", [100] * len(values), values, **options)["passed"] == expected


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ([1.3], {}, False),
        ([1.1], {}, True),
        ([0.1] * 10, {}, True),
        ([1.3] * 10, {}, False),
        ([1.3] * 10, {"tolerances": {"kl": 0.5}}, True),
        ([1] * 9 + [4], {}, True),
        ([1] * 9 + [4], {"predictions": 300}, False),
        ([1] * 9 + [40], {}, False),
    ],
)
def test_kl_fails_beyond_tolerance_unless_rounding_can_explain_it(values, options, expected):
    assert compare_values("kl", [1] * len(values), values, **options)["passed"] == expected


def test_unlabelled_rows_do_not_hide_loss_on_labelled_rows():
    baseline = create_baseline("rouge1", [100, 100, 100] + [0] * 17)
    for sample in baseline.samples[3:]:
        sample.labelled = False
    result = compare_with_baseline(replace_values(baseline, "rouge1", [0, 0, 100] + [0] * 17), baseline, {})["rouge1"]
    assert (result["baseline"], result["passed"], result["worse_samples"]) == (100, False, [0, 1])


def test_worse_samples_start_with_the_worst():
    assert compare_values("f1", [50] * 4, [40, 60, 10, 50])["worse_samples"] == [2, 0]
