"""Rotary position embeddings (RoPE), and the scaling types that extend a model's context length."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from octavo.errors import InputError, require_positive
from octavo.language.layers import require_supported

RopeParameters = Mapping[str, Any]

# YaRN keeps the frequencies with more than BETA_FAST periods in the original context, and divides those with fewer
# than BETA_SLOW by the factor.
YARN_BETA_FAST = 32
YARN_BETA_SLOW = 1
YARN_MIN_RAMP_WIDTH = 0.001
YARN_LOG_COEFFICIENT = 0.1


def compute_rotary_frequencies(rotary_dim: int, theta: float) -> Tensor:
    """Compute the unscaled angle per position, in radians, of each pair of channels: float32 `[rotary_dim // 2]`."""
    # Models are built on the meta device, but no checkpoint stores this buffer, so it needs real values.
    exponents = torch.arange(0, rotary_dim, 2, device="cpu") / rotary_dim
    return 1.0 / theta**exponents


def read_rope_parameters(config: PreTrainedConfig) -> RopeParameters:
    """Return the config's validated `rope_parameters`. Every scaling type has a `factor`."""
    parameters = dict(config.rope_parameters)
    rope_type = parameters.get("rope_type")
    require_supported("rope_type", rope_type, list(SCALING_FUNCTIONS))
    require_supported("partial_rotary_factor", parameters.get("partial_rotary_factor", 1), [1])
    if rope_type == "yarn" and parameters.get("factor") is None:
        parameters["factor"] = config.max_position_embeddings / parameters["original_max_position_embeddings"]
    if rope_type != "default" and parameters.get("factor") is None:
        raise InputError(f"the config sets rope_type to {rope_type!r}, but no factor")
    require_positive(rope_theta=parameters["rope_theta"], factor=parameters.get("factor"))
    return parameters


def compute_scaled_frequencies(head_size: int, parameters: RopeParameters) -> Tensor:
    """Compute the float32 `[head_size // 2]` frequencies. Dynamic scaling is applied to them at run time."""
    frequencies = compute_rotary_frequencies(head_size, parameters["rope_theta"])
    return SCALING_FUNCTIONS[parameters["rope_type"]](frequencies, parameters)


def compute_attention_factor(parameters: RopeParameters) -> float:
    """Compute the multiplier of the cosines and sines, which only YaRN has."""
    if parameters["rope_type"] != "yarn":
        return 1.0
    if parameters.get("attention_factor") is not None:
        return float(parameters["attention_factor"])
    growth = YARN_LOG_COEFFICIENT * math.log(max(parameters["factor"], 1))
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        return (1 + growth * parameters["mscale"]) / (1 + growth * parameters["mscale_all_dim"])
    return 1 + growth


def compute_context_length(max_position_embeddings: int, parameters: RopeParameters) -> int:
    """Return `max_position_embeddings`, or the length that the scaling extends the context to if that is greater."""
    if parameters["rope_type"] in ("linear", "dynamic"):
        original_length = max_position_embeddings
    elif parameters["rope_type"] == "yarn":
        original_length = parameters["original_max_position_embeddings"]
    else:
        return max_position_embeddings
    return max(max_position_embeddings, int(original_length * parameters["factor"]))


def _apply_llama3_scaling(frequencies: Tensor, parameters: RopeParameters) -> Tensor:
    """Divide low frequencies by `factor`, keep high frequencies, and interpolate between the two bands."""
    low_freq_factor = parameters["low_freq_factor"]
    high_freq_factor = parameters["high_freq_factor"]
    periods_in_context = parameters["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    unscaled_fraction = (periods_in_context - low_freq_factor) / (high_freq_factor - low_freq_factor)
    scaled_frequencies = frequencies / parameters["factor"]
    return scaled_frequencies.lerp(frequencies, unscaled_fraction.clamp(0, 1))


def _apply_yarn_scaling(frequencies: Tensor, parameters: RopeParameters) -> Tensor:
    """Scale as Llama 3 does, but interpolate linearly in the index of the channel pair."""
    num_pairs = len(frequencies)

    def compute_pair_index(periods_in_context: float) -> float:
        frequency = 2 * math.pi * periods_in_context / parameters["original_max_position_embeddings"]
        return -num_pairs * math.log(frequency, parameters["rope_theta"])

    ramp_start = compute_pair_index(parameters.get("beta_fast") or YARN_BETA_FAST)
    ramp_end = compute_pair_index(parameters.get("beta_slow") or YARN_BETA_SLOW)
    if parameters.get("truncate", True):
        ramp_start = math.floor(ramp_start)
        ramp_end = math.ceil(ramp_end)
    ramp_start = max(ramp_start, 0)
    ramp_end = min(ramp_end, 2 * num_pairs - 1)  # YaRN's reference code bounds it by the head size, not by num_pairs
    ramp_width = (ramp_end - ramp_start) or YARN_MIN_RAMP_WIDTH
    scaled_fraction = (torch.arange(num_pairs, device="cpu") - ramp_start) / ramp_width
    return frequencies.lerp(frequencies / parameters["factor"], scaled_fraction.clamp(0, 1))


SCALING_FUNCTIONS: dict[str, Callable[[Tensor, RopeParameters], Tensor]] = {
    "default": lambda frequencies, _: frequencies,
    "linear": lambda frequencies, parameters: frequencies / parameters["factor"],
    "dynamic": lambda frequencies, _: frequencies,
    "yarn": _apply_yarn_scaling,
    "llama3": _apply_llama3_scaling,
}
