"""Random sampling from logits, with temperature, top-k and top-p."""

import torch
from torch import Tensor

from octavo.ops.registry import define_kernel_function


@define_kernel_function
def sample_tokens(
    logits: Tensor, temperature: Tensor, uniform: Tensor, top_k: Tensor | None, top_p: Tensor | None
) -> Tensor:
    """Sample one token per row by inverting the cumulative distribution, in vocabulary order.

    Args:
        logits: `[num_rows, vocab_size]`, in any float dtype.
        temperature: float32 `[num_rows]`. 0 selects the argmax.
        uniform: float32 `[num_rows]`, the row's random number in [0, 1).
        top_k: int32 `[num_rows]`. 0 keeps every token. None, with `top_p`, if no row is truncated.
        top_p: float32 `[num_rows]`, applied after `top_k`. Tokens that tie with the last one kept are also kept.

    Returns:
        int32 `[num_rows]` token ids.
    """
    is_greedy = temperature == 0
    max_logits, greedy_tokens = logits.max(1, keepdim=True)
    # The probabilities stay unnormalized: the largest of each row is 1.
    probs = (logits.float() - max_logits).div_(temperature.masked_fill(is_greedy, 1)[:, None]).exp_()
    if top_k is not None and top_p is not None:
        probs.masked_fill_(probs < _find_min_kept_prob(probs, top_k, top_p), 0)
    cumulative_probs = probs.cumsum(1)
    # The target lies in (0, total], so the first sum that reaches it belongs to a token with a nonzero probability.
    target = (1 - uniform[:, None]) * cumulative_probs[:, -1:]
    is_reached = (cumulative_probs >= target) & (probs > 0)
    is_reached.scatter_(1, _find_last_nonzero(probs), True)  # a parallel scan is not exactly monotonic
    sampled_tokens = is_reached.byte().argmax(1)
    return torch.where(is_greedy, greedy_tokens[:, 0], sampled_tokens).int()


def _find_min_kept_prob(probs: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Return the `[num_rows, 1]` entry of `probs` of the least likely token that top-k and then top-p keep."""
    vocab_size = probs.shape[1]
    sorted_probs = probs.sort(1, descending=True).values
    last_index = top_k.masked_fill(top_k == 0, vocab_size).clamp(max=vocab_size).long()[:, None] - 1
    cumulative_probs = sorted_probs.cumsum(1)
    nucleus_probability = top_p[:, None] * cumulative_probs.gather(1, last_index)
    nucleus_index = torch.searchsorted(cumulative_probs, nucleus_probability).minimum(last_index)
    return sorted_probs.gather(1, torch.where(top_p[:, None] < 1, nucleus_index, last_index))


def _find_last_nonzero(probs: Tensor) -> Tensor:
    """Return the `[num_rows, 1]` index of each row's last nonzero entry."""
    return probs.shape[1] - 1 - (probs > 0).flip(1).byte().argmax(1, keepdim=True)
