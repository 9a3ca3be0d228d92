"""The project's gate fails small regressions of each stored baseline, and passes differences in rounding."""

import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import octavo
from ci import gate
from octavo.workflow.common.baseline import KL, Baseline
from octavo.workflow.common.regression import MIN_STABLE_MARGIN, compare_with_baseline
from tests.support.baselines import replace_values
from tests.support.files import remove_checksums

BASELINES = {path.stem: Baseline.read(path) for path in sorted(gate.BASELINE_DIRECTORY.glob("*.json"))}
TRIAL_COUNT = 100
# The standard deviation of the logarithm of one prediction's KL divergence, when its rounding errors are drawn again.
PREDICTION_NOISE = {"bert": 0.2, "llama": 1.0, "gptj": 1.0}


def list_baselines(metric):
    return [name for name, baseline in BASELINES.items() if metric in baseline.metric_names]


def list_failed_metrics(baseline, metric, values):
    results = compare_with_baseline(replace_values(baseline, metric, values), baseline, tolerances={})
    return [name for name, result in results.items() if not result["passed"]]


def draw_kl_values(name, rng):
    baseline = BASELINES[name]
    noise = PREDICTION_NOISE[name.split("-")[0].removesuffix("_real")] / np.sqrt(baseline.list_weights(KL))
    return baseline.list_values(KL) * rng.lognormal(0, noise)


def test_each_architecture_has_a_kl_baseline():
    assert {"bert-sample", "llama-sample", "gptj-default"} <= set(list_baselines(KL))
    assert "bert-sample" in list_baselines("f1")


@pytest.mark.parametrize("name", list_baselines(KL))
def test_kl_increase_of_30_percent_fails(name):
    values = draw_kl_values(name, np.random.default_rng(0))
    baseline = BASELINES[name]
    values *= 1.3 * baseline.compute_mean(KL) / np.average(values, weights=baseline.list_weights(KL))
    assert list_failed_metrics(baseline, KL, values) == [KL]


@pytest.mark.parametrize("name", list_baselines(KL))
def test_rounding_noise_in_kl_passes(name):
    rng = np.random.default_rng(0)
    assert not any(list_failed_metrics(BASELINES[name], KL, draw_kl_values(name, rng)) for _ in range(TRIAL_COUNT))


@pytest.mark.parametrize(
    ("name", "metric"), [(name, metric) for metric in ("f1", "rouge1") for name in list_baselines(metric)]
)
def test_score_loss_of_1_percent_on_every_sample_fails(name, metric):
    values = 0.99 * np.array(BASELINES[name].list_values(metric))
    assert list_failed_metrics(BASELINES[name], metric, values) == [metric]


@pytest.mark.parametrize("name", list_baselines("f1"))
def test_f1_loss_of_1_percent_in_one_answer_fails_unless_it_was_a_near_tie(name):
    baseline = BASELINES[name]
    loss = 0.01 * sum(baseline.list_values("f1"))
    outcomes = []
    for index, sample in enumerate(baseline.samples):
        if sample.metrics["f1"] >= loss:
            values = baseline.list_values("f1")
            values[index] -= loss
            outcomes.append(bool(list_failed_metrics(baseline, "f1", values)))
            assert outcomes[-1] == (sample.margin >= MIN_STABLE_MARGIN)
    assert np.mean(outcomes) > 0.5


@pytest.fixture(scope="module")
def gptj_artifact(tmp_path_factory):
    directory = tmp_path_factory.mktemp("gptj")
    octavo.calibrate(gate.TINY_GPTJ, directory, calibration="sample")
    return directory


@pytest.mark.slow
def test_other_rounding_passes(gptj_artifact):
    """Fake quantization accumulates in float32, so its last bits differ like another CPU's."""
    result = octavo.gate(gptj_artifact, gate.BASELINE_DIRECTORY / "gptj-default.json", "sample", qlevel=2)
    assert result["passed"], result["regressions"]


@pytest.mark.slow
def test_artifact_with_one_wrong_scale_fails(gptj_artifact, tmp_path, monkeypatch, capsys):
    directory = shutil.copytree(gptj_artifact, tmp_path / "artifact")
    qparams = {name: tensor.clone() for name, tensor in load_file(directory / "qparams.safetensors").items()}
    qparams["transformer.h.1.mlp.fc_out.weight_scale"] *= 1.05
    save_file(qparams, directory / "qparams.safetensors")
    remove_checksums(directory)
    monkeypatch.setitem(gate.CASES, "gptj", lambda quantize: [next(gate.iter_gptj_parts(quantize))])
    assert gate.main(["gptj", "--artifact", str(directory)]) == 1
    assert "FAIL gptj/default kl" in capsys.readouterr().out
