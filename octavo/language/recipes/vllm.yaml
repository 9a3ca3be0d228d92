# The most accurate W8A8 that vLLM loads. Its online Hadamard needs layers without biases, and no tensor parallelism.
linear:
  scale: token
  smoothing: 0.5
  smoothing_statistic: rms
  fold: true
  hadamard: 64
  weight_range: weighted_mse
  rounding: gptq
attention:
  format: float
