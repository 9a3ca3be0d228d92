"""Per-token cross entropy and KL divergence, and their gradients with respect to the logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.ops.head import Head
from octavo.ops.registry import define_kernel_function, define_kernel_operator


class _ChunkLoss(NamedTuple):
    losses: Tensor  # [num_tokens]
    log_probs: Tensor  # [num_tokens, vocab_size]
    teacher_probs: Tensor | None  # like `log_probs`; None for cross entropy


def _compute_chunk_loss(logits: Tensor, target: Tensor) -> _ChunkLoss:
    """Compute cross entropy if `target` is token ids, or KL divergence if it is teacher logits."""
    compute_dtype = torch.promote_types(logits.dtype, torch.float32)
    log_probs = logits.log_softmax(1, compute_dtype)
    if target.ndim == 1:
        return _ChunkLoss(-log_probs.gather(1, target[:, None])[:, 0], log_probs, None)
    teacher_log_probs = target.log_softmax(1, compute_dtype)
    teacher_probs = target.softmax(1, compute_dtype)
    losses = teacher_log_probs.sub_(log_probs).mul_(teacher_probs).sum(1)
    return _ChunkLoss(losses, log_probs, teacher_probs)


def compute_chunk_target(target: Tensor | Head, rows: slice, dtype: torch.dtype) -> Tensor:
    """Return the token ids of `rows`, or the teacher's logits for them in `dtype`."""
    return target.select_rows(rows).compute_logits(dtype) if isinstance(target, Head) else target[rows]


@define_kernel_function
def compute_token_losses(head: Head, target: Tensor | Head) -> Tensor:
    """Compute each token's cross entropy to int64 [num_tokens] ids, or its KL divergence from a teacher `Head`.

    Returns float32 [num_tokens], or float64 for a float64 head. Call it with gradients disabled.
    """
    dtype = torch.float64 if head.hidden.dtype == torch.float64 else torch.float32
    losses = head.hidden.new_empty(head.num_tokens, dtype=dtype)
    for rows in head.iter_chunks():
        logits = head.select_rows(rows).compute_logits(dtype)
        losses[rows] = _compute_chunk_loss(logits, compute_chunk_target(target, rows, dtype)).losses
        del logits  # free this chunk before the next one is allocated
    return losses


def _fake_logit_gradients(logits: Tensor, **_: Any) -> Tensor:
    return logits.new_empty(logits.shape[0], dtype=torch.promote_types(logits.dtype, torch.float32))


@define_kernel_operator(fake=_fake_logit_gradients, mutates=("logits",))
def logit_gradients(logits: Tensor, target: Tensor, scale: Tensor) -> Tensor:
    """Return each token's loss ([num_tokens], at least float32), and overwrite `logits` with its scaled gradient.

    Args:
        logits: Float [num_tokens, vocab_size].
        target: int64 [num_tokens] token ids, or teacher logits shaped like `logits`.
        scale: Float [num_tokens], the multiplier of each token's gradient.
    """
    losses, log_probs, teacher_probs = _compute_chunk_loss(logits, target)
    gradients = log_probs.exp_()
    if teacher_probs is None:
        gradients[torch.arange(len(target)), target] -= 1
    else:
        gradients.sub_(teacher_probs)
    torch.mul(gradients, scale[:, None], out=logits)
    return losses
