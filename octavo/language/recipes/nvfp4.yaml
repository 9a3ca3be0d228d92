# NVFP4 weights and activations, with an FP8 KV cache.
linear:
  format: nvfp4
  smoothing: search
  fold: true
  weight_range: mse
  rounding: gptq
attention:
  format: fp8
  scale: head
  query: static
