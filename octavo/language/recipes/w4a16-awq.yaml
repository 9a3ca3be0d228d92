# The format of `w4a16` by AWQ: searched smoothing and clipping, then rounding to nearest.
linear:
  format: int4
  group_size: 64
  weight_zero_point: true
  smoothing: search
  smoothing_statistic: mean
  fold: true
  weight_range: weighted_mse
attention:
  format: float
