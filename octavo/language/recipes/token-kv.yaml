# `default` with a run-time scale for each token and head of the KV cache.
linear:
  scale: token
  smoothing: 0.5
  smoothing_statistic: rms
  hadamard: 64
attention:
  scale: token
  query: token
head:
  format: int8
