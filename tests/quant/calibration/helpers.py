"""In-memory calibration of a transformers model."""

import octavo
from octavo.ops.step import Sample
from octavo.quant.recipe import Recipe
from octavo.runtime.quantize import quantize_in_memory
from tests import tiny
from tests.support.oracles import compute_kl, compute_logits, compute_reference_logits

PROMPTS = tiny.sample_prompts(40, 90, 300, 700)


def calibrate_in_memory(reference, recipe, prompts=PROMPTS):
    samples = [Sample(prompt) for prompt in prompts]
    return quantize_in_memory(octavo.load(reference, device="cpu"), Recipe.parse(recipe), samples)


def compute_kl_from_reference(model, reference, prompts):
    return compute_kl(compute_reference_logits(reference, prompts), compute_logits(model, prompts), model.is_causal)
