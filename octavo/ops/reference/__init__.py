"""The operators' reference implementations, in plain PyTorch. Every kernel is tested against them.

Parameter names are the operators' released argument names: `codes` is a quantized tensor, `sums` a GEMM accumulator,
`layer` one layer's KV cache, and `centered` selects LayerNorm instead of RMSNorm.
"""
