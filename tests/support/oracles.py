"""Logits and tokens from Octavo and from transformers, in comparable form."""

import torch

from octavo.generators.generator import BatchingConfig
from octavo.generators.prompt_logits import run_teacher_forced
from octavo.ops.step import Sample
from tests import tiny

PROMPTS = tiny.sample_prompts(1, 64, 65, 200)


def compute_logits(model, prompts):
    """Concatenate the logits of all positions. For BERT, the second half of each prompt has token type 1."""
    if model.is_causal:
        chunks = []
        for tokens in prompts:
            chunks += run_teacher_forced(model.graph, model.cache_shape, tokens, model.device)
        return torch.cat(chunks).cpu()
    samples = [Sample(tokens, len(tokens) // 2 + 1) for tokens in prompts]
    encoder = model.create_engine(samples, None, BatchingConfig())
    return torch.cat([torch.tensor(output.values) for output in encoder.stream(samples)])


@torch.no_grad()
def compute_reference_logits(reference, prompts):
    """Compute what `compute_logits` does with a transformers model."""
    logits = []
    for tokens in prompts:
        input_ids = torch.tensor([tokens])
        if reference.can_generate():
            logits.append(reference(input_ids).logits[0])
        else:
            token_type_ids = (torch.arange(len(tokens)) > len(tokens) // 2).long()
            output = reference(input_ids, token_type_ids=token_type_ids[None])
            logits.append(torch.stack([output.start_logits[0], output.end_logits[0]], dim=1))
    return torch.cat(logits)


@torch.no_grad()
def generate_reference_tokens(reference, prompt, beams=1, stop_ids=None, **options):
    if stop_ids:
        options["eos_token_id"] = stop_ids
    input_ids = torch.tensor([prompt])
    sequences = reference.generate(
        input_ids,
        attention_mask=torch.ones_like(input_ids),
        num_beams=beams,
        do_sample=False,
        pad_token_id=0,
        **options,
    )
    return sequences[0, len(prompt) :].tolist()


def compute_kl(reference_logits, logits, causal):
    """Compute the mean KL divergence in float64, over the vocabulary or, for BERT, over the positions."""
    dim = 1 if causal else 0
    reference_logprobs = reference_logits.double().log_softmax(dim)
    logprobs = logits.double().log_softmax(dim)
    return (reference_logprobs.exp() * (reference_logprobs - logprobs)).sum(dim).mean().item()


def assert_same_logits(model, reference, prompts=PROMPTS, tolerance=1e-4):
    """Assert that the largest error is below `tolerance` times the largest reference logit."""
    actual = compute_logits(model, prompts)
    expected = compute_reference_logits(reference, prompts)
    assert (actual - expected).abs().max() < tolerance * expected.abs().max()
