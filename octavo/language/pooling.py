"""Pooling of an encoder's token outputs into one vector per sequence."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


def _compute_weighted_mean(outputs: Tensor, weights: Tensor) -> Tensor:
    return (outputs * weights).sum(1) / weights.sum(1)


def _select_last_token(outputs: Tensor, mask: Tensor) -> Tensor:
    is_last = mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))
    return (outputs * is_last).sum(1)


# By the names of sentence-transformers. Each maps `[batch, length, width]` outputs and a `[batch, length, 1]` mask of
# zeros and ones to `[batch, width]`.
POOLING_FUNCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda outputs, _: outputs[:, 0],
    "max": lambda outputs, mask: outputs.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": _compute_weighted_mean,
    "mean_sqrt_len_tokens": lambda outputs, mask: (outputs * mask).sum(1) / mask.sum(1).sqrt(),
    "weightedmean": lambda outputs, mask: _compute_weighted_mean(outputs, mask * mask.cumsum(1)),
    "lasttoken": _select_last_token,
}


class Pooling(NamedTuple):
    modes: tuple[str, ...]  # keys of POOLING_FUNCTIONS, whose results are concatenated
    normalize: bool = False  # to an L2 norm of 1

    def apply_masked(self, outputs: Tensor, mask: Tensor) -> Tensor:
        """Pool right-padded `[batch, length, width]` outputs to float32 `[batch, len(modes) * width]`.

        `mask` is `[batch, length]`, and 0 for padding.
        """
        float_mask = mask.float().unsqueeze(-1)
        pooled = torch.cat([POOLING_FUNCTIONS[mode](outputs.float(), float_mask) for mode in self.modes], dim=1)
        return F.normalize(pooled, dim=1) if self.normalize else pooled
