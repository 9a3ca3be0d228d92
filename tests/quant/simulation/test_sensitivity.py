"""Sensitivity estimates against direct measurement."""

import pytest

import octavo
from octavo.ops.step import Sample
from octavo.quant.simulation import kl_estimator
from octavo.workflow.common.inspection import create_sensitivity_analyzer
from tests import tiny
from tests.support.oracles import compute_kl, compute_logits, compute_reference_logits


@pytest.mark.slow
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_estimated_kl_matches_quantizing_each_layer_alone(architecture, artifacts, monkeypatch):
    monkeypatch.setattr(kl_estimator, "NUM_PROBES", 16)
    samples = [Sample(tokens) for tokens in tiny.sample_prompts(*[40] * 60)]
    model = octavo.load(artifacts[architecture], dtype="float32")
    analyzer = create_sensitivity_analyzer(model, model.load_float_checkpoint())
    sensitivities = analyzer.compute_layer_sensitivities(samples)
    assert sensitivities.keys() == analyzer.quantized_names
    for name, sensitivity in sensitivities.items():
        assert sensitivity.kl == pytest.approx(analyzer.compute_kl(samples, [name]), rel=0.4, abs=1e-7), name


def test_simulated_kl_matches_qlevel_4_against_transformers(artifacts):
    prompts = tiny.sample_prompts(*[150] * 8)
    model = octavo.load(artifacts["llama"], dtype="float32")
    reference_logits = compute_reference_logits(tiny.build_model("llama"), prompts)
    expected = compute_kl(reference_logits, compute_logits(model, prompts), True)
    analyzer = create_sensitivity_analyzer(model, model.load_float_checkpoint())
    actual = analyzer.compute_kl([Sample(tokens) for tokens in prompts], analyzer.quantized_names)
    assert actual == pytest.approx(expected, rel=0.2)
