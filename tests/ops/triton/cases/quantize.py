import torch

from octavo import ops
from tests.ops.triton.cases.common import DEVICE, FLOAT, FP8, INT8, Call, create_normal, create_positive, register_cases


@register_cases(
    {"rows": 1, "width": 576, "norm": "rms"},
    {"rows": 37, "width": 1536},
    {"rows": 37, "width": 200, "hadamard": 0, "norm": "layer", "dynamic": False},
    {"rows": 9, "width": 96, "hadamard": 32, "norm": "layer"},
    {"rows": 9, "width": 96, "hadamard": 0, "norm": "rms", "dynamic": False, "dtype": FLOAT},
    {"rows": 9, "width": 320, "group_size": 128},
    compiled_only=(
        {"rows": 300, "width": 576, "hadamard": 0, "group_size": 128, "dtype": FP8, "norm": "rms"},
        {"rows": 9, "width": 128, "hadamard": 128, "dtype": FP8},
        {"rows": 4099, "width": 4096, "norm": "rms"},
        {"rows": 1031, "width": 14336},
        {"rows": 1031, "width": 28672},
        {"rows": 1031, "width": 14336, "hadamard": 128},
        {"rows": 1031, "width": 4096, "hadamard": 128, "norm": "rms", "dynamic": False},
        {"rows": 4099, "width": 1024, "norm": "layer", "dynamic": False},
    ),
)
def build_quantize_rows(rows, width, hadamard=64, norm=None, dynamic=True, dtype=INT8, group_size=0):
    x = create_normal(rows, width, dtype=FLOAT) + 0.5
    arguments = {
        "x": x,
        "multiplier": create_positive(width, mean=20),
        "hadamard": hadamard,
        "dynamic": dynamic,
        "zero_point": 0 if dynamic else 7,
        "dtype": dtype,
        "block": group_size,
    }
    if norm is None:
        x[0] = 0  # its scale must stay invertible
    else:
        arguments |= {"norm_weight": create_positive(width), "eps": 1e-5}
    if norm == "layer":
        arguments |= {"norm_bias": create_normal(width), "centered": True}
    return Call(ops.quantize_rows, arguments)


@register_cases(
    {"heads": 9, "kv_heads": 3, "head_size": 64},
    {"heads": 3, "kv_heads": 1, "head_size": 48, "hadamard": 16},
    {"heads": 2, "kv_heads": 2, "head_size": 48, "pairs": 8, "interleaved": True, "dynamic": False},
    {"heads": 6, "kv_heads": 3, "head_size": 48, "hadamard": 16, "token_scales": True, "head_norm": True},
    compiled_only=(
        {"heads": 32, "kv_heads": 8, "head_size": 128, "hadamard": 64, "token_scales": True, "head_norm": True},
        {"heads": 2, "kv_heads": 1, "head_size": 32, "dtype": FP8},
        {"heads": 32, "kv_heads": 8, "head_size": 128},
        {"heads": 32, "kv_heads": 8, "head_size": 128, "hadamard": 64},
        {"heads": 16, "kv_heads": 16, "head_size": 256, "pairs": 32, "interleaved": True},
    ),
)
def build_rope_store(
    heads,
    kv_heads,
    head_size,
    pairs=None,
    interleaved=False,
    dynamic=True,
    dtype=INT8,
    hadamard=0,
    token_scales=False,
    head_norm=False,
):
    num_tokens = 19
    num_pages = 3
    page_size = 64
    query_width = heads * head_size
    kv_width = kv_heads * head_size
    qkv = create_normal(num_tokens, query_width + 2 * kv_width, dtype=FLOAT)
    query, key, value = qkv.split([query_width, kv_width, kv_width], 1)
    positions = torch.arange(num_tokens, device=DEVICE) * 97
    arguments = {
        "query": query,
        "key": key,
        "value": value,
        "angles": ops.rotary_angles(positions, create_positive(pairs or head_size // 2)),
        "interleaved": interleaved,
        "layer": create_normal(2, num_pages, kv_heads, page_size, head_size, dtype=dtype),
        "slots": torch.randperm(num_pages * page_size, device=DEVICE)[:num_tokens].int(),
        "query_multiplier": create_positive(query_width, mean=30),
        "key_multiplier": create_positive(kv_width, mean=30),
        "value_multiplier": create_positive(kv_width, mean=30),
        "dynamic": dynamic,
        "hadamard": hadamard,
    }
    if head_norm:
        arguments["query_norm_weight"] = create_positive(head_size)
        arguments["key_norm_weight"] = create_positive(head_size)
        arguments["eps"] = 0.1
    if token_scales:
        arguments["scale_cache"] = create_positive(2, num_pages, kv_heads, page_size, 1)
        return Call(ops.rope_store, arguments, mutated=("layer", "scale_cache"))
    return Call(ops.rope_store, arguments, mutated=("layer",))
