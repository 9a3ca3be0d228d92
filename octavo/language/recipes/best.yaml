# The most accurate W8A8KV8: `token-kv` with a wider Hadamard, GPTQ, searched weight scales and a float LM head.
linear:
  scale: token
  smoothing: 0.5
  smoothing_statistic: rms
  hadamard: 128
  weight_range: weighted_mse
  rounding: gptq
attention:
  scale: token
  query: token
