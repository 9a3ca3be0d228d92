import math

import torch

from octavo import ops
from tests.ops.triton.cases.common import (
    DEVICE,
    FLOAT,
    FP8,
    INT8,
    Call,
    create_normal,
    create_positive,
    get_unit_output_scale,
    register_cases,
)


@register_cases(
    {"m": 1, "k": 72, "n": 50},
    {"m": 37, "k": 576, "n": 96},
    {"m": 133, "k": 208, "n": 288},
    {"m": 133, "k": 72, "n": 51},
    compiled_only=(
        {"m": 4099, "k": 14336, "n": 4096},
        {"m": 3, "k": 4096, "n": 50401},
        {"m": 300, "k": 4096, "n": 50401},
    ),
)
def build_matmul(m, k, n):
    return Call(ops.matmul, {"codes": create_normal(m, k, dtype=INT8), "weight": create_normal(n, k, dtype=INT8)})


@register_cases(
    {"m": 5, "residual": "plain"},
    {"m": 5, "activation": "silu", "gated": True},
    {"m": 131, "residual": "plain"},
    {"m": 131, "residual": "layer_norm"},
    {"m": 131, "activation": "gelu_tanh", "dtype": FP8},
    {"m": 389, "activation": "silu", "gated": True},
    {"m": 389, "activation": "gelu", "static": True},
    compiled_only=(
        {"m": 4099, "k": 4096, "n": 28672, "activation": "silu", "gated": True},
        {"m": 4099, "k": 1024, "n": 4096, "activation": "gelu", "static": True},
        *({"m": m, "k": 4096, "n": 4096, "residual": "plain"} for m in (40, 100, 200, 500, 1100, 4099)),
        *({"m": 8448, "k": k, "n": 1024, "residual": "layer_norm"} for k in (1024, 4096)),
        {"m": 4099, "k": 4096, "n": 4096, "dtype": FP8},
    ),
)
def build_linear(m, k=144, n=352, activation="", gated=False, residual=None, static=False, dtype=INT8):
    """With `static`, the input has no row scale and the output is INT8."""
    arguments = {
        "codes": create_normal(m, k, dtype=dtype),
        "row_scale": None if static else create_positive(m, 1),
        "weight": create_normal(n, k, dtype=dtype),
        "column_scale": create_positive(n, mean=get_unit_output_scale(k)),
        "bias": create_normal(n),
        "dtype": FLOAT,
        "activation": activation,
        "gated": gated,
    }
    if static:
        arguments |= {"dtype": INT8, "multiplier": create_positive(n, mean=30), "zero_point": -100}
    if residual is not None:
        arguments["residual"] = create_normal(m, n, dtype=FLOAT)
    if residual == "layer_norm":
        arguments |= {"residual_moments": create_positive(m, 2), "residual_gain": create_positive(n)}
    return Call(ops.linear, arguments)


@register_cases({"m": 5}, {"m": 133}, compiled_only=({"m": 4099, "k": 4096, "n": 4096},))
def build_float8_block_linear(m, k=336, n=160):
    num_blocks = math.ceil(k / 128)
    arguments = {
        "codes": create_normal(m, k, dtype=FP8),
        "row_scale": create_positive(m, num_blocks),
        "weight": create_normal(n, k, dtype=FP8),
        "column_scale": create_positive(n, num_blocks, mean=get_unit_output_scale(k)),
        "bias": create_normal(n),
        "dtype": FLOAT,
        "residual": create_normal(m, n, dtype=FLOAT),
    }
    return Call(ops.linear, arguments)


@register_cases({"m": 5}, {"m": 133}, compiled_only=({"m": 4099, "k": 4096, "n": 4096}, {"m": 133, "dtype": FP8}))
def build_weight_only_linear(m, k=144, n=352, dtype=INT8):
    arguments = {
        "codes": create_normal(m, k, dtype=FLOAT),
        "row_scale": None,
        "weight": create_normal(n, k, dtype=dtype),
        "column_scale": create_positive(n, mean=0.01),
        "bias": None,
        "dtype": FLOAT,
    }
    return Call(ops.linear, arguments)


@register_cases(
    {"m": 1, "activation": "silu", "gated": True},
    {"m": 11, "group_size": 64, "zero_points": True, "residual": True},
    {"m": 37, "group_size": 32, "zero_points": True, "activation": "gelu", "n": 51},
    {"m": 70, "activation": "silu", "gated": True},
    {"m": 1031, "zero_points": True, "residual": True, "k": 168, "n": 40},
    compiled_only=(
        *({"m": m, "k": 14336, "n": 4096, "residual": True} for m in (1, 16, 100, 4099)),
        {"m": 8, "k": 4096, "n": 28672, "activation": "silu", "gated": True, "zero_points": True},
        {"m": 3, "k": 576, "n": 960, "group_size": 32},
    ),
)
def build_linear_w4a16(m, k=336, n=96, group_size=128, zero_points=False, activation="", gated=False, residual=False):
    scale_shape = (n, math.ceil(k / group_size))
    arguments = {
        "x": create_normal(m, k, dtype=FLOAT),
        "weight": torch.randint(256, (n, k // 2), dtype=torch.uint8, device=DEVICE),
        "scales": create_positive(*scale_shape, mean=k**-0.5 / 5),
        "zero_points": torch.randint(16, scale_shape, dtype=torch.uint8, device=DEVICE) if zero_points else None,
        "group_size": group_size,
        "bias": create_normal(n),
        "activation": activation,
        "gated": gated,
        "residual": create_normal(m, n, dtype=FLOAT) if residual else None,
    }
    return Call(ops.linear_w4a16, arguments)
