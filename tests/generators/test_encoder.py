"""The encoder's logits do not depend on packing or padding."""

import numpy as np

import octavo
from octavo.generators.generator import BatchingConfig
from octavo.ops.step import Sample
from tests import tiny

SAMPLES = [Sample(tokens, len(tokens) // 2 + 1) for tokens in tiny.sample_prompts(1, 300, 7, 7, 7, 7, 7, 7, 200, 64)]


def compute_logits(model, samples):
    engine = model.create_engine(samples, None, BatchingConfig(step_tokens=512))
    outputs = list(engine.stream(samples))
    assert [output.key for output in outputs] == list(range(len(samples)))
    return np.concatenate([output.values for output in outputs])


def test_padded_asynchronous_steps_match_single_samples(checkpoints, use_padded_runner):
    model = octavo.load(checkpoints["bert"], dtype="float32")
    expected = np.concatenate([compute_logits(model, [sample]) for sample in SAMPLES])
    use_padded_runner()
    np.testing.assert_allclose(compute_logits(model, SAMPLES), expected, atol=1e-4)
