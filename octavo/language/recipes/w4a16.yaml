# INT4 weights in groups of 64 with zero points, by error-compensating GPTQ. Activations and the KV cache stay in float.
linear:
  format: int4
  group_size: 64
  weight_zero_point: true
  smoothing: 0.5
  smoothing_statistic: rms
  fold: true
  weight_range: weighted_mse
  rounding: gptq
  error_compensation: true
attention:
  format: float
