"""A second-order estimate of the KL divergence that an error in one operator's output causes."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from octavo.ops.head import Head

NUM_PROBES = 4  # the relative standard error of an estimated KL is at least sqrt(2 / (NUM_PROBES * num_samples))


def estimate_kl_sums(
    heads: Sequence[Head],
    outputs: Mapping[str, Tensor],
    errors: Mapping[str, Tensor],
    lengths: list[int],
    generator: torch.Generator,
    *,
    is_gaussian: bool = False,
) -> dict[str, float]:
    """Estimate the KL divergence, summed over all predictions, that each of `errors` causes alone.

    Take a random cotangent of the logits whose covariance is their Fisher matrix. To second order, an error `e` in an
    output with gradient `g` then costs `(g . e) ** 2 / 2` on average, so a few backward passes serve all operators.

    Args:
        heads: each sample's predictions, with their autograd graph.
        outputs: each operator's float output in that graph, [num_tokens, width].
        errors: the quantization error of each of those outputs.
        lengths: each sample's number of tokens.
        is_gaussian: the predictions are means of Gaussians with unit variance, instead of logits.
    """
    kl_sums = dict.fromkeys(errors, 0.0)
    if not errors:
        return kl_sums
    hidden_states = [head.hidden for head in heads]
    sample_cotangents = _sample_gaussian_cotangents if is_gaussian else _sample_cotangents
    cotangents = [sample_cotangents(head, generator) for head in heads]
    for probe in range(NUM_PROBES):
        gradients = torch.autograd.grad(
            outputs=hidden_states,
            inputs=[outputs[name] for name in errors],
            grad_outputs=[probes[probe] for probes in cotangents],
            retain_graph=True,
        )
        for name, gradient in zip(errors, gradients):
            sample_terms = (gradient.float() * errors[name]).sum(1).split(lengths)
            kl_sums[name] += sum(float(terms.sum()) ** 2 for terms in sample_terms) / 2 / NUM_PROBES
    return kl_sums


def _sample_gaussian_cotangents(head: Head, generator: torch.Generator) -> Tensor:
    """Sample NUM_PROBES cotangents of `head.hidden`. The Fisher matrix of a unit Gaussian's mean is the identity."""
    return head.hidden.new_empty(NUM_PROBES, *head.hidden.shape).normal_(generator=generator)


def _sample_cotangents(head: Head, generator: torch.Generator) -> Tensor:
    """Sample NUM_PROBES cotangents of the logits, and pull them back to `head.hidden`: [NUM_PROBES, *hidden.shape]."""
    chunks = []
    for rows in head.iter_chunks():
        probabilities = head.select_rows(rows).compute_logits().softmax(1)
        sqrt_probabilities = probabilities.sqrt()
        probes = []
        for _ in range(NUM_PROBES):
            # With random signs s, `x = s * sqrt(p)` and `x - p * sum(x)` has the covariance `diag(p) - p p^T`.
            x = torch.empty_like(probabilities).bernoulli_(generator=generator).mul_(2).sub_(1)  # the signs
            x *= sqrt_probabilities
            x = x.addcmul_(probabilities, x.sum(1, keepdim=True), value=-1).to(head.hidden.dtype)
            probes.append(x if head.weight is None else x @ head.weight)
        chunks.append(torch.stack(probes))
    return torch.cat(chunks, 1)
