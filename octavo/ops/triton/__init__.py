"""Triton kernels for CUDA devices. Importing this package registers them with their operators."""

from octavo.ops.triton import (  # noqa: F401
    attention,
    cross_entropy,
    gemm,
    gemm_w4a16,
    logit_gradients,
    norm_quantize,
    rope_kv_cache,
    sampling,
)
