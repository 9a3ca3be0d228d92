"""Cross entropy and KL divergence fused with the output projection, so the full logits are never materialized."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.errors import InputError
from octavo.ops.head import Head
from octavo.ops.reference.loss import compute_chunk_target, compute_token_losses, logit_gradients

IGNORED = -100  # the target of a token that is excluded from the loss


def cross_entropy(head: Head, targets: Tensor, mean: bool = False, logits_dtype: torch.dtype = torch.float32) -> Tensor:
    """Compute the cross entropy of `head`'s logits.

    Args:
        head: The logits. Gradients flow to its `hidden`, `weight` and `bias`.
        targets: Integer [num_tokens] token ids, or `IGNORED`.
        mean: Return the mean over the tokens that are not ignored, or 0 if there are none. Its gradients are computed
            in the forward pass, so the backward pass does not recompute the logits and can run only once.
        logits_dtype: The dtype of the logit chunks from which gradients are computed. Without gradients, the chunks are
            at least float32.

    Returns:
        Float32 [num_tokens] with 0 for ignored tokens, or a scalar if `mean`.
    """
    if targets.shape != (head.num_tokens,):
        raise InputError(f"targets must have shape [{head.num_tokens}], one per token, got {list(targets.shape)}")
    loss_mask = targets != IGNORED
    token_ids = targets.long().where(loss_mask, 0)
    is_out_of_range = (token_ids < 0) | (token_ids >= head.vocab_size)
    if is_out_of_range.any():
        raise InputError(f"target {targets[is_out_of_range][0]} is outside the vocabulary of size {head.vocab_size}")
    return _compute_loss(head, token_ids, loss_mask, mean, logits_dtype)


def kl_divergence(
    head: Head,
    teacher: Head,
    ignored: Tensor | None = None,
    mean: bool = False,
    logits_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Compute KL(teacher || head). `teacher` gets no gradient.

    `ignored` is a bool [num_tokens] mask of excluded tokens. The other arguments and the result are as in
    `cross_entropy`.
    """
    student_shape = [head.num_tokens, head.vocab_size]
    teacher_shape = [teacher.num_tokens, teacher.vocab_size]
    if student_shape != teacher_shape:
        raise InputError(f"the logits of head have shape {student_shape}, but those of teacher have {teacher_shape}")
    loss_mask = head.hidden.new_ones(head.num_tokens, dtype=torch.bool) if ignored is None else ~ignored
    return _compute_loss(head, teacher, loss_mask, mean, logits_dtype)


def _compute_loss(
    head: Head, target: Tensor | Head, loss_mask: Tensor, mean: bool, logits_dtype: torch.dtype
) -> Tensor:
    """Compute cross entropy if `target` is token ids, or KL divergence if it is a teacher."""
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in head):
        if head.weight is None or head.column_scale is not None:
            raise InputError("gradients require a head with a float weight, but head.weight is None or quantized")
        function = _MeanLoss if mean else _TokenLosses
        return function.apply(head.hidden, head.weight, head.bias, target, loss_mask, logits_dtype)
    with torch.no_grad():
        losses = compute_token_losses(head, target).where(loss_mask, 0)
    return losses.sum() / loss_mask.sum().clamp(min=1) if mean else losses


class _HeadGradients(NamedTuple):
    hidden: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


def _compute_losses_and_gradients(
    head: Head,
    target: Tensor | Head,
    token_weights: Tensor,
    logits_dtype: torch.dtype,
    needs_input_grad: tuple[bool, ...],
) -> tuple[Tensor, _HeadGradients]:
    """Return each token's loss, and the required gradients of `losses @ token_weights`, in one pass over the chunks."""
    assert head.weight is not None
    if head.hidden.dtype == torch.float64:
        logits_dtype = torch.float64
    needs_hidden_grad, needs_weight_grad, needs_bias_grad = needs_input_grad[:3]
    losses = torch.empty_like(token_weights)
    grad_hidden = torch.empty_like(head.hidden) if needs_hidden_grad else None
    grad_weight = torch.empty_like(head.weight) if needs_weight_grad else None
    grad_bias = token_weights.new_zeros(head.vocab_size) if needs_bias_grad else None
    if grad_weight is not None and head.num_tokens == 0:
        grad_weight.zero_()  # otherwise the first chunk initializes it

    for rows in head.iter_chunks():
        # `logit_gradients` overwrites the logits with their gradients.
        grad_logits = head.select_rows(rows).compute_logits(logits_dtype)
        losses[rows] = logit_gradients(
            grad_logits, compute_chunk_target(target, rows, logits_dtype), token_weights[rows]
        )
        if grad_bias is not None:
            grad_bias += grad_logits.sum(0, dtype=grad_bias.dtype)
        grad_logits = grad_logits.to(head.hidden.dtype)
        if grad_hidden is not None:
            torch.mm(grad_logits, head.weight, out=grad_hidden[rows])
        if grad_weight is not None:
            grad_weight.addmm_(grad_logits.T, head.hidden[rows], beta=0 if rows.start == 0 else 1)
        del grad_logits  # free this chunk before the next one is allocated
    return losses, _HeadGradients(grad_hidden, grad_weight, grad_bias)


class _TokenLosses(torch.autograd.Function):
    """Per-token losses. The backward pass recomputes the logits."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor | Head,
        loss_mask: Tensor,
        logits_dtype: torch.dtype,
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, loss_mask)
        ctx.target = target
        ctx.logits_dtype = logits_dtype
        return compute_token_losses(Head(hidden, weight, bias), target).where(loss_mask, 0)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, loss_mask = ctx.saved_tensors
        _, gradients = _compute_losses_and_gradients(
            head=Head(hidden, weight, bias),
            target=ctx.target,
            token_weights=grad_output.where(loss_mask, 0),
            logits_dtype=ctx.logits_dtype,
            needs_input_grad=ctx.needs_input_grad,
        )
        return gradients.hidden, gradients.weight, gradients.bias, None, None, None


class _MeanLoss(torch.autograd.Function):
    """The mean loss. Each token's weight is known in advance, so the forward pass also computes the gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor | Head,
        loss_mask: Tensor,
        logits_dtype: torch.dtype,
    ) -> Tensor:
        compute_dtype = torch.promote_types(hidden.dtype, torch.float32)
        token_weights = loss_mask / loss_mask.sum(dtype=compute_dtype).clamp(min=1)
        losses, ctx.gradients = _compute_losses_and_gradients(
            head=Head(hidden, weight, bias),
            target=target,
            token_weights=token_weights,
            logits_dtype=logits_dtype,
            needs_input_grad=ctx.needs_input_grad,
        )
        return losses @ token_weights

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        if gradients is None:
            raise RuntimeError("backward can run only once for a loss computed with mean=True")
        ctx.gradients = None  # autograd copies a gradient that is still referenced elsewhere
        if grad_output != 1:
            for gradient in gradients:
                if gradient is not None:
                    gradient.mul_(grad_output)
        return gradients.hidden, gradients.weight, gradients.bias, None, None, None
