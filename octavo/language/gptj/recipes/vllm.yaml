# The most accurate W8A8 that vLLM loads, without tensor parallelism. It cannot rotate a layer that has a bias.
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
# Q, K and V share their input and its smoothing with fc_in, so they need its scheme.
layers:
  "*.[qkv]_proj": {hadamard: 0}
  "*.mlp.*": {hadamard: 0}
