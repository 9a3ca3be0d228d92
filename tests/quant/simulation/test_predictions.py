"""Lowering and sensitivity analysis of encoders whose output is not an answer span."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from octavo import ops
from octavo.ops.formats import INT8
from octavo.ops.step import Sample, iter_batches
from octavo.quant.graph.tracing import trace
from octavo.quant.lowering.lower import lower
from octavo.quant.qparams import LinearQParams, QParams
from octavo.quant.recipe import LinearScheme
from octavo.quant.simulation import kl_estimator
from octavo.quant.simulation.predictions import EncoderOutput
from octavo.quant.simulation.sensitivity import SensitivityAnalyzer

CPU = torch.device("cpu")
WIDTH = 32
SEQ_LEN = 6


class Encoder(nn.Module):
    """One attention layer, then a pooler and a classifier unless `num_labels` is 0."""

    def __init__(self, num_labels):
        super().__init__()
        self.embedding = nn.Embedding(100, WIDTH)
        self.projections = nn.ModuleDict({name: nn.Linear(WIDTH, WIDTH) for name in "qkv"})
        self.pooler = nn.Linear(WIDTH, WIDTH) if num_labels else None
        self.classifier = nn.Linear(WIDTH, num_labels) if num_labels else None

    def forward(self, batch):
        x = self.embedding(batch.tokens)
        query, key, value = (projection(x) for projection in self.projections.values())
        x = ops.attention(query, key, value, batch.spans, WIDTH, causal=False).index_select(0, batch.outputs)
        return x if self.pooler is None else self.classifier(ops.activation(self.pooler(x), "tanh"))


def quantize_linears(traced, float_weights):
    qparams = QParams()
    weights = dict(float_weights)
    for name, spec in traced.linears.items():
        scale = INT8.compute_group_scales(INT8.compute_group_amax(weights[spec.weight_name]))
        weights[spec.weight_name] = INT8.pack(weights[spec.weight_name] / scale)
        qparams.set_layer(name, LinearQParams(LinearScheme(), scale))
    return weights, qparams


def compute_categorical_kl(actual, expected):
    return F.kl_div(actual.log_softmax(-1), expected.log_softmax(-1), log_target=True, reduction="none").sum(-1)


def compute_first_token_binary_kl(actual, expected):
    bernoulli = torch.distributions.Bernoulli
    return torch.distributions.kl_divergence(bernoulli(logits=expected[:, 0]), bernoulli(logits=actual[:, 0]))


def compute_mean_cosine_distance(actual, expected):
    return 1 - F.cosine_similarity(actual.mean(1), expected.mean(1))


@pytest.mark.parametrize(
    ("num_labels", "encoder_output", "compute_divergence"),
    [
        (5, EncoderOutput("classes"), compute_categorical_kl),
        (1, EncoderOutput("classes", pool=lambda rows: rows[:1]), compute_first_token_binary_kl),
        (0, EncoderOutput("embedding", pool=lambda rows: rows.mean(0)), compute_mean_cosine_distance),
    ],
    ids=["token_labels", "reranker", "embedding"],
)
def test_simulated_and_estimated_kl_match_qlevel_4(num_labels, encoder_output, compute_divergence, monkeypatch):
    monkeypatch.setattr(kl_estimator, "NUM_PROBES", 16)
    torch.manual_seed(0)
    model = Encoder(num_labels).requires_grad_(False)
    traced = trace(model)
    weights, qparams = quantize_linears(traced, model.state_dict())
    samples = [Sample(tokens) for tokens in torch.randint(100, (40, SEQ_LEN)).tolist()]
    ((_, batch),) = iter_batches(samples, len(samples) * SEQ_LEN, causal=False, device=CPU)
    graph = lower(traced, weights, qparams, 4, CPU, torch.float32).graph
    actual, expected = (module(batch).double().unflatten(0, (-1, SEQ_LEN)) for module in (graph, model))

    analyzer = SensitivityAnalyzer(traced, model.state_dict(), weights, qparams, CPU, torch.float32, encoder_output)
    expected_kl = compute_divergence(actual, expected).mean().item()
    assert analyzer.compute_kl(samples, analyzer.quantized_names) == pytest.approx(expected_kl, rel=0.2)
    for name, sensitivity in analyzer.compute_layer_sensitivities(samples).items():
        assert sensitivity.kl == pytest.approx(analyzer.compute_kl(samples, [name]), rel=0.4, abs=3e-8), name
