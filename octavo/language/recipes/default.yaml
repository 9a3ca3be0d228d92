# W8A8KV8 with dynamic per-token activation scales, and static KV cache scales.
linear:
  scale: token
  smoothing: 0.5
  smoothing_statistic: rms
  hadamard: 64
attention:
  scale: rotated
  query: token
head:
  format: int8
