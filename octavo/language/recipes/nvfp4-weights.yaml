# Weight-only NVFP4 with GPTQ. Activations and the KV cache stay in float.
linear:
  format: nvfp4
  weight_only: true
  weight_range: mse
  rounding: gptq
attention:
  format: float
