"""Calibration of an attention layer's query, key and value."""

import functools

import torch
from torch import Tensor

from octavo import ops
from octavo.ops.reference.layers import split_rotary_pairs
from octavo.quant.algorithms.attention_scales import (
    balance_key_scale,
    compute_head_amax,
    compute_key_smoothing,
    compute_shared_zero_point_qparams,
    compute_value_smoothing,
)
from octavo.quant.algorithms.observers import ChannelStatsObserver, clamp_channel_amax, validate_range
from octavo.quant.calibration.calibrator import Observation, PassSetup
from octavo.quant.graph.specs import AttentionSpec, RopeSpec
from octavo.quant.qparams import AttentionQParams, expand_to_query_heads
from octavo.quant.recipe import AttentionScheme


class AttentionCalibrator:
    """Observes Q, K and V in one pass. Static scales of the smoothed and rotated Q or K add a pass."""

    def __init__(self, spec: AttentionSpec, scheme: AttentionScheme) -> None:
        self.spec = spec
        self._scheme = scheme
        self._head_size = spec.head_size
        preprocess = None
        if spec.rope is not None:
            preprocess = functools.partial(_compute_rotary_pair_norms, rope=spec.rope, head_size=spec.head_size)
        self._query = ChannelStatsObserver(preprocess)
        self._key = ChannelStatsObserver(preprocess)
        self._value = ChannelStatsObserver()

    @property
    def passes(self) -> list[PassSetup]:
        if self._scheme.scale == "rotated" or (self._scheme.has_token_scales and self._scheme.query == "static"):
            return [self._observe_inputs, self._observe_rotated_inputs]
        return [self._observe_inputs]

    def compute_qparams(self) -> AttentionQParams:
        self._validate_ranges()
        return self._compute_asymmetric_qparams() if self._scheme.zero_point else self._compute_symmetric_qparams()

    @functools.cached_property
    def _k_smoothing(self) -> Tensor:
        """Cached, because the second pass replaces the statistics that it is computed from."""
        return compute_key_smoothing(self._query.rms, self._key.rms, self._head_size)

    def _observe_inputs(self) -> list[Observation]:
        return [
            Observation(self.spec.query, self._query),
            Observation(self.spec.key, self._key),
            Observation(self.spec.value, self._value),
        ]

    def _observe_rotated_inputs(self) -> list[Observation]:
        """Replace the statistics of Q and K."""
        self._validate_ranges()
        transform = functools.partial(ops.transform, hadamard=self._scheme.get_hadamard_size(self._head_size))
        query_multiplier = self._expand_to_query_channels(self._k_smoothing)
        self._query = ChannelStatsObserver(functools.partial(transform, multiplier=query_multiplier))
        self._key = ChannelStatsObserver(functools.partial(transform, multiplier=1 / self._k_smoothing))
        return [Observation(self.spec.query, self._query), Observation(self.spec.key, self._key)]

    def _validate_ranges(self) -> None:
        validate_range(f"{self.spec.name}.q_scale", self._query.amax)
        validate_range(f"{self.spec.name}.k_scale", self._key.amax)
        validate_range(f"{self.spec.name}.v_scale", self._value.amax)

    def _compute_symmetric_qparams(self) -> AttentionQParams:
        scheme = self._scheme
        if scheme.has_token_scales:
            v_scale = compute_value_smoothing(self._value.rms)[None]
            k_scale = torch.ones_like(v_scale)
        else:
            v_scale = self._compute_cache_scale(self._value.amax, per_head=scheme.scale == "head")
            k_scale = self._compute_cache_scale(self._key.amax, per_head=scheme.scale in ("head", "rotated"))
        if scheme.scale == "balanced":
            k_scale = balance_key_scale(k_scale, self._query, self._key, self._head_size, scheme.query)
        q_scale = None
        if scheme.query == "static":
            query_amax = self._query.amax * self._expand_to_query_channels(k_scale)  # K's scale is folded into Q
            q_scale = scheme.number_format.compute_scale(compute_head_amax(query_amax, self._head_size))
        k_smoothing = self._k_smoothing if scheme.is_rotated else None
        return AttentionQParams(scheme, k_scale=k_scale, v_scale=v_scale, q_scale=q_scale, k_smoothing=k_smoothing)

    def _compute_asymmetric_qparams(self) -> AttentionQParams:
        compute_qparams = functools.partial(compute_shared_zero_point_qparams, head_size=self._head_size)
        v_head_scale, v_zero_point = compute_qparams(self._value.min, self._value.max)
        k_head_scale, k_zero_point = compute_qparams(self._get_minimum(self._key), self._key.max)
        k_scale = k_head_scale.repeat_interleave(self._head_size, dim=1)
        query_multiplier = self._expand_to_query_channels(k_scale)
        q_scale, q_zero_point = compute_qparams(
            self._get_minimum(self._query) * query_multiplier, self._query.max * query_multiplier
        )
        return AttentionQParams(
            scheme=self._scheme,
            k_scale=k_scale,
            v_scale=v_head_scale.repeat_interleave(self._head_size, dim=1),
            q_scale=q_scale,
            q_zero_point=q_zero_point,
            k_zero_point=k_zero_point,
            v_zero_point=v_zero_point,
        )

    def _get_minimum(self, stats: ChannelStatsObserver) -> Tensor:
        """Return the per-channel minimum of Q or K. RoPE can rotate a channel to either sign."""
        return stats.min if self.spec.rope is None else -stats.amax

    def _compute_cache_scale(self, channel_amax: Tensor, *, per_head: bool) -> Tensor:
        """Return the [1, kv_width] scale of K or V."""
        if per_head:
            amax = compute_head_amax(channel_amax, self._head_size).repeat_interleave(self._head_size, dim=1)
        else:
            amax = clamp_channel_amax(channel_amax)[None]
        return self._scheme.number_format.compute_scale(amax)

    def _expand_to_query_channels(self, key_channels: Tensor) -> Tensor:
        return expand_to_query_heads(key_channels, self.spec.query_width, self._head_size)[0]


def _compute_rotary_pair_norms(x: Tensor, rope: RopeSpec, head_size: int) -> Tensor:
    """Replace both channels of each rotary pair by the pair's norm, which bounds them at every position.

    Low-frequency pairs barely rotate within the calibration length, so their observed ranges would clip in a long text.
    """
    heads = x.unflatten(1, (-1, head_size)).to(torch.float32, copy=True)
    first, second = split_rotary_pairs(heads, rope.num_pairs, rope.interleaved)
    pair_norm = torch.hypot(first, second)
    first.copy_(pair_norm)
    second.copy_(pair_norm)
    return heads.flatten(1)
