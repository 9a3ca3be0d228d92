import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from scipy import stats

import octavo
from octavo.generators.generator import BatchingConfig
from octavo.workflow.common.benchmark_job import create_job_for_data
from octavo.workflow.common.fidelity import FloatReference
from octavo.workflow.common.fidelity_statistics import SampleFidelity, summarize_fidelity
from tests import tiny
from tests.support.loadgen import QUESTION_ROWS

# The second prompt spans two chunks of teacher forcing.
SUMMARY_ROWS = [{"input": "The bridge reopened. " * count, "output": "the bridge"} for count in (1, 130)]


def create_job(model, data, max_new_tokens=None):
    return create_job_for_data(
        octavo.load(model, tokenizer=tiny.build_tokenizer(model.can_generate())),
        benchmark=None,
        data=data,
        columns=None,
        row_limit=None,
        max_new_tokens=max_new_tokens,
        batching=BatchingConfig(),
    )


def build_perturbed_model(architecture):
    model = tiny.build_model(architecture)
    for parameter in model.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    return model


def assert_matches_logits(fidelity, logits, float_logits):
    log_probs = logits.double().log_softmax(1)
    expected_kl = F.kl_div(log_probs, float_logits.double().log_softmax(1), log_target=True, reduction="batchmean")
    assert fidelity.kl == pytest.approx(float(expected_kl), rel=1e-2)
    assert fidelity.agreement_count == (logits.argmax(1) == float_logits.argmax(1)).sum()
    assert fidelity.prediction_count == len(logits)


@pytest.mark.slow
@torch.no_grad()
def test_decoder_fidelity_matches_transformers_on_the_float_outputs():
    float_model = tiny.build_model("llama")
    model = build_perturbed_model("llama")
    float_job = create_job(float_model, SUMMARY_ROWS, max_new_tokens=12)
    reference = FloatReference(float_job, float_job.generate_responses())
    fidelities = reference.measure(create_job(model, SUMMARY_ROWS, max_new_tokens=12), responses=[])
    assert len(float_job.task.samples[1].tokens) > 512

    bfloat16_model = transformers.AutoModelForCausalLM.from_config(float_model.config, dtype=torch.bfloat16)
    bfloat16_model.load_state_dict(float_model.state_dict())
    bfloat16_divergences = []
    for sample, fidelity in zip(float_job.task.samples, fidelities, strict=True):
        tokens = float_model.generate(torch.tensor([sample.tokens]), max_new_tokens=12, min_new_tokens=1)
        rows = slice(len(sample.tokens) - 1, -1)
        float_logits = float_model(tokens).logits[0, rows]
        assert_matches_logits(fidelity, model(tokens).logits[0, rows], float_logits)
        bfloat16_probs = bfloat16_model(tokens).logits[0, rows].double().softmax(1)
        bfloat16_divergences.extend(stats.entropy(float_logits.double().softmax(1), bfloat16_probs, axis=1))
    assert reference.measure_bfloat16(float_job)["kl"] == pytest.approx(np.mean(bfloat16_divergences), rel=0.5)


@torch.no_grad()
def test_question_answering_fidelity_matches_transformers():
    float_model = tiny.build_model("bert")
    model = build_perturbed_model("bert")
    float_job = create_job(float_model, QUESTION_ROWS[:3])
    job = create_job(model, QUESTION_ROWS[:3])
    fidelities = FloatReference(float_job, float_job.generate_responses()).measure(job, job.generate_responses())
    for sample, fidelity in zip(job.task.samples, fidelities, strict=True):
        tokens = torch.tensor([sample.tokens])
        segments = (torch.arange(len(sample.tokens)) >= sample.second_segment).long()[None]
        logits = torch.cat(model(tokens, token_type_ids=segments).to_tuple())
        assert_matches_logits(fidelity, logits, torch.cat(float_model(tokens, token_type_ids=segments).to_tuple()))


def draw_correlated_samples(rng):
    """Twelve samples of different lengths, each with its own mean KL divergence and its own agreement rate."""
    counts = rng.integers(20, 128, 12)
    kl_sums = rng.gamma(counts / 2, 2 * 0.01 * rng.gamma(4, 1 / 4, 12))
    return list(map(SampleFidelity, kl_sums, rng.binomial(counts, rng.beta(18, 2, 12)), counts))


def test_intervals_cover_the_true_means_despite_correlation_within_samples():
    rng = np.random.default_rng(0)
    fidelities = [summarize_fidelity(draw_correlated_samples(rng)) for _ in range(1000)]
    for key, true_mean in (("kl_interval", 0.01), ("top1_interval", 0.9)):
        coverage = np.mean([fidelity[key][0] <= true_mean <= fidelity[key][1] for fidelity in fidelities])
        assert 0.92 <= coverage <= 0.98, key


def test_identical_predictions_have_the_exact_binomial_interval():
    fidelity = summarize_fidelity([SampleFidelity(0.0, 10, 10)] * 3)
    assert fidelity["kl_interval"] == [0, 0]
    assert fidelity["top1_interval"] == pytest.approx(list(stats.binomtest(30, 30).proportion_ci()))


def test_single_sample_has_no_interval():
    fidelity = summarize_fidelity([SampleFidelity(1.0, 3, 4)])
    assert (fidelity["kl"], fidelity["top1_agreement"]) == (0.25, 0.75)
    assert (fidelity["kl_interval"], fidelity["top1_interval"]) == (None, None)
