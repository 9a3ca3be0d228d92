"""The float operators that models are written in. Activations are [num_tokens, width], with heads concatenated."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.ops.registry import define_composite_operator

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "tanh": torch.tanh,
}


@define_composite_operator()
def activation(x: Tensor, function: str) -> Tensor:
    """Apply `ACTIVATIONS[function]` elementwise. The result has the shape and dtype of `x`."""
    return ACTIVATIONS[function](x)


@define_composite_operator()
def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centered: bool) -> Tensor:
    """Apply LayerNorm if `centered`, or else RMSNorm, in float32. The result has the shape and dtype of `x`.

    `x` is [num_tokens, width]. `weight` and `bias` are float32 [width]; only LayerNorm uses `bias`.
    """
    if centered:
        return F.layer_norm(x.float(), weight.shape, weight, bias, eps).to(x.dtype)
    return F.rms_norm(x.float(), weight.shape, weight, eps).to(x.dtype)


@define_composite_operator()
def head_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Apply RMSNorm in float32 to each head of `x` ([num_tokens, num_heads * head_size]). The result is like `x`.

    `weight` is float32 [head_size], and all heads share it.
    """
    heads = x.float().unflatten(1, (-1, weight.shape[0]))
    return F.rms_norm(heads, weight.shape, weight, eps).flatten(1).to(x.dtype)


@define_composite_operator()
def ntk_frequencies(frequencies: Tensor, lengths: Tensor, factor: float, original_length: int) -> Tensor:
    """Return each token's RoPE frequencies under dynamic NTK scaling, as float32 [num_tokens, num_pairs].

    Args:
        frequencies: The unscaled frequencies, float32 [num_pairs].
        lengths: Integer [num_tokens], the sequence length that each token's frequencies are scaled for.
        factor: How fast RoPE's base grows with the length.
        original_length: The length up to which the frequencies are unscaled.
    """
    num_pairs = frequencies.shape[0]
    growth = 1 + (lengths - original_length).clamp(min=0) * (factor / original_length)
    # The base is multiplied by growth ** (num_pairs / (num_pairs - 1)). Float64 makes the power's last bit, which
    # differs between vector and scalar code, independent of a token's index in the batch.
    exponents = torch.arange(num_pairs, dtype=torch.float64, device=frequencies.device) / (1 - num_pairs)
    return (frequencies * growth.double()[:, None] ** exponents).float()


@define_composite_operator()
def rotary_angles(positions: Tensor, frequencies: Tensor, scale: float = 1.0) -> Tensor:
    """Return RoPE's cosines and sines, times `scale` (YaRN's attention factor), as float32 [num_tokens, 2, num_pairs].

    `positions` is integer [num_tokens], and `frequencies` is float32 [num_pairs] or [num_tokens, num_pairs].
    """
    angles = positions[:, None] * frequencies
    cos_sin = torch.stack([angles.cos(), angles.sin()], dim=1)
    return cos_sin if scale == 1 else cos_sin * scale


def split_rotary_pairs(heads: Tensor, num_pairs: int, interleaved: bool) -> tuple[Tensor, Tensor]:
    """Return [..., num_pairs] views of the first and second channel of each RoPE pair in `heads` ([..., head_size])."""
    rotary_dim = 2 * num_pairs
    if interleaved:
        return heads[..., 0:rotary_dim:2], heads[..., 1:rotary_dim:2]
    return heads[..., :num_pairs], heads[..., num_pairs:rotary_dim]


@define_composite_operator()
def rope(x: Tensor, angles: Tensor, head_size: int, interleaved: bool) -> Tensor:
    """Apply RoPE in float32 to the first 2 * num_pairs channels of each head. The result is like `x`.

    Args:
        x: Float [num_tokens, num_heads * head_size].
        angles: The result of `rotary_angles`.
        head_size: The number of channels per head.
        interleaved: Pair adjacent channels (GPT-J style) instead of channels num_pairs apart (GPT-NeoX style).
    """
    heads = x.unflatten(1, (-1, head_size)).to(torch.float32, copy=True)
    cos = angles[:, :1]
    sin = angles[:, 1:]
    first, second = split_rotary_pairs(heads, angles.shape[2], interleaved)
    rotated_first = first * cos - second * sin
    rotated_second = second * cos + first * sin
    first[:] = rotated_first
    second[:] = rotated_second
    return heads.flatten(1).to(x.dtype)
