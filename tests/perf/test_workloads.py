import numpy as np
import pytest
import torch

from octavo.perf.random_model import create_quantized_model, create_random_checkpoint
from octavo.perf.workloads import WORKLOADS

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("name", "published_count"),
    [
        ("bert-large", 0.334e9),
        ("gptj-6b", 6.05e9),
        ("llama-8b", 8.03e9),
        ("llama-70b", 68.98e9),
        ("qwen3-8b", 8.19e9),
        ("llama-1b", 1.236e9),
        ("smollm2", 0.1345e9),
    ],
)
def test_workload_has_published_parameter_count(name, published_count):
    shapes = create_random_checkpoint(WORKLOADS[name].config, CPU).parameter_shapes
    assert sum(shape.numel() for shape in shapes.values()) == pytest.approx(published_count, rel=0.002)


@pytest.mark.parametrize("name", ["bert-large", "bert-large-cpu", "llama-70b"])
def test_prompts_have_stated_mean_length(name):
    workload = WORKLOADS[name]
    lengths = [len(sample.tokens) for sample in workload.create_samples()]
    assert np.mean(lengths) == pytest.approx(workload.lengths.mean, rel=0.03)


def test_random_model_uses_int8_range_and_generates_full_length(tiny_workloads):
    workload = tiny_workloads["llama"]
    samples = workload.create_samples(1)
    model = create_quantized_model(workload.config, workload.recipe, samples, CPU)

    weight_stds = [weight.float().std() for weight in model.artifact.weights.values() if weight.dtype == torch.int8]
    assert min(weight_stds) > 20
    assert max(weight_stds) < 60
    outputs = model.create_engine(samples, workload.decoding, workload.batching).stream(samples)
    assert sum(len(output.values) for output in outputs) == workload.decoding.max_new_tokens
