"""The arithmetic of the query, key and value scales. Channels are ordered [num_heads, head_size], flattened."""

import torch
from torch import Tensor

from octavo.ops.element_types import MIN_AMAX
from octavo.ops.formats import INT8
from octavo.quant.algorithms.observers import ChannelStatsObserver, clamp_channel_amax

# A query head's typical absmax, as a fraction of its RMS norm (per-token scales) or of its calibrated absmax (static).
QUERY_AMAX_FRACTION = {"token": 0.6, "static": 0.5}


def compute_head_amax(channel_amax: Tensor, head_size: int) -> Tensor:
    """Reduce `channel_amax` ([num_channels]) to [1, num_heads]."""
    return channel_amax.view(-1, head_size).amax(1)[None]


def compute_key_smoothing(query_rms: Tensor, key_rms: Tensor, head_size: int) -> Tensor:
    """Return the [kv_width] vector that divides K and multiplies Q to give each channel the same RMS in both."""
    num_kv_heads = len(key_rms) // head_size
    query_rms_by_kv_head = query_rms.view(num_kv_heads, -1, head_size).square().mean(1).sqrt()
    return (clamp_channel_amax(key_rms) / clamp_channel_amax(query_rms_by_kv_head.flatten())).sqrt()


def compute_value_smoothing(value_rms: Tensor) -> Tensor:
    """Return the [kv_width] vector that divides V before its run-time scale is computed, and multiplies the output.

    The square root minimizes the output's error if every channel matters equally.
    """
    return clamp_channel_amax(value_rms).sqrt()


def balance_key_scale(
    k_scale: Tensor, query: ChannelStatsObserver, key: ChannelStatsObserver, head_size: int, query_granularity: str
) -> Tensor:
    """Increase the per-channel `k_scale` ([1, kv_width]) where that lowers the error of the attention scores.

    K's scale is folded into Q, so Q's rounding error is multiplied by K's quantized values. With `r` the scale of Q,
    a channel contributes `(q * scale) ** 2 + (r * k / scale) ** 2`, whose minimum is at `scale = sqrt(r * k / q)`.
    """
    k_scale = k_scale.view(-1, 1, head_size)
    grouped_shape = (len(k_scale), -1, head_size)
    if query_granularity == "static":
        head_magnitude = (query.amax.view(grouped_shape) * k_scale).amax(2, keepdim=True)
    else:
        head_magnitude = (query.rms.view(grouped_shape) * k_scale).norm(dim=2, keepdim=True)
    kv_head_magnitude = head_magnitude.square().mean(1, keepdim=True).sqrt()
    query_scale = QUERY_AMAX_FRACTION[query_granularity] * kv_head_magnitude / INT8.qmax
    optimal_scale = query_scale.sqrt() * compute_key_smoothing(query.rms, key.rms, head_size).view(k_scale.shape)
    return k_scale.maximum(optimal_scale).view(1, -1)


def compute_shared_zero_point_qparams(minimum: Tensor, maximum: Tensor, head_size: int) -> tuple[Tensor, Tensor]:
    """Return INT8 scales per head ([1, num_heads]) and one int8 zero point ([1]) for all heads.

    `minimum` and `maximum` are [num_channels], and each channel's range contains 0.
    """
    negative_extent = compute_head_amax(-minimum, head_size)
    positive_extent = compute_head_amax(maximum, head_size)
    num_intervals = INT8.qmax - INT8.qmin
    negative_fraction = (negative_extent / (negative_extent + positive_extent).clamp(min=MIN_AMAX)).mean()
    negative_intervals = (num_intervals * negative_fraction).round().clamp(1, num_intervals - 1)
    positive_intervals = num_intervals - negative_intervals
    scale = torch.maximum(negative_extent / negative_intervals, positive_extent / positive_intervals)
    zero_point = (negative_intervals + INT8.qmin).to(torch.int8)
    return scale.clamp(min=MIN_AMAX), zero_point.view(1)
