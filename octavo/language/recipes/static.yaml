# W8A8KV8 with only static scales, for accelerators without dynamic quantization.
linear:
  scale: static
  input_range: mse
  smoothing: search
  smoothing_statistic: search
  hadamard: 128
  weight_range: mse
attention:
  scale: rotated
  query: static
