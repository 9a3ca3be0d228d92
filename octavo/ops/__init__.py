"""The operators of Octavo's graphs. Importing this package registers them under `torch.ops.octavo`.

`reference` defines each operator in plain PyTorch. `cpu` and `triton` register kernels against those definitions.
"""

from octavo.ops import cpu  # noqa: F401  (registers the CPU kernels)
from octavo.ops.reference import loss as _loss  # noqa: F401  (registers `logit_gradients`)
from octavo.ops.reference.attention import attention
from octavo.ops.reference.kv_cache import rope_store, store
from octavo.ops.reference.layers import activation, head_norm, norm, ntk_frequencies, rope, rotary_angles
from octavo.ops.reference.linear import linear, linear_w4a16, matmul, rescale
from octavo.ops.reference.paged_attention import paged_attention
from octavo.ops.reference.quantize import (
    dequantize,
    dequantize_blocks,
    dynamic_scale,
    quantize,
    quantize_blocks,
    quantize_rows,
    transform,
)

__all__ = [
    "activation",
    "attention",
    "dequantize",
    "dequantize_blocks",
    "dynamic_scale",
    "head_norm",
    "linear",
    "linear_w4a16",
    "matmul",
    "norm",
    "ntk_frequencies",
    "paged_attention",
    "quantize",
    "quantize_blocks",
    "quantize_rows",
    "rescale",
    "rope",
    "rope_store",
    "rotary_angles",
    "store",
    "transform",
]
