"""Per-channel factors that move activation outliers into the weights.

From absmax they are SmoothQuant's (Xiao, Lin et al., 2023), and from mean magnitudes AWQ's (Lin, Tang et al., 2024).
After a Hadamard rotation, both operands' rounding errors depend on their norms, whose product RMS statistics minimize.
"""

from collections.abc import Iterable

from torch import Tensor

from octavo.quant.algorithms.observers import clamp_channel_amax
from octavo.quant.algorithms.weight_quantizer import WeightQuantizer
from octavo.quant.recipe import LinearScheme
from octavo.quant.transforms import transform_input, transform_weight

ALPHA_CANDIDATES = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
MIN_SQUARED_NORM = 1e-30


def compute_smoothing(input_magnitude: Tensor, weight_magnitude: Tensor, alpha: float) -> Tensor:
    """Return the vector that divides the input and multiplies the weight. All three tensors are [in_features]."""
    return clamp_channel_amax(input_magnitude) ** alpha / clamp_channel_amax(weight_magnitude) ** (1 - alpha)


def select_smoothing(candidates: Iterable[Tensor], x: Tensor, weight: Tensor, scheme: LinearScheme) -> Tensor:
    """Return the candidate vector with which `scheme` gives `x @ weight.T` the least squared error.

    Each token's error is relative to its output norm. Otherwise the massive activations of a sequence's first token
    would decide the result alone.
    """
    reference = x @ weight.T
    squared_norm = reference.square().sum(1).clamp(min=MIN_SQUARED_NORM)

    def compute_error(smoothing: Tensor) -> float:
        difference = _compute_fake_quantized_output(x, weight, smoothing, scheme) - reference
        return (difference.square().sum(1) / squared_norm).sum().item()

    return min(candidates, key=compute_error)


def _compute_fake_quantized_output(x: Tensor, weight: Tensor, smoothing: Tensor, scheme: LinearScheme) -> Tensor:
    number_format = scheme.number_format
    x = transform_input(x, smoothing, scheme.hadamard)
    if scheme.scale == "static":
        scale = number_format.compute_scale(x.abs().max())
        x = number_format.round(x / scale) * scale
    elif not scheme.weight_only:
        x = WeightQuantizer(x, number_format.activation_format, x.abs().max()).fake_quantize()
    weight = transform_weight(weight, smoothing, scheme.hadamard)
    quantizer = WeightQuantizer(weight, number_format, weight.abs().max(), has_zero_point=scheme.weight_zero_point)
    return x @ quantizer.fake_quantize().T
