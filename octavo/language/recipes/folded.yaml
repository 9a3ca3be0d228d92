# W8A8 with a float KV cache, for other inference engines. Smoothing is folded into the weights.
linear:
  smoothing: search
  fold: true
  rounding: gptq
attention:
  format: float
