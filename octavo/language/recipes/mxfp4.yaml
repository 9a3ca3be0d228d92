# MXFP4 weights, calibrated without data. Activations and the KV cache stay in float.
linear:
  format: mxfp4
  weight_only: true
  weight_range: mse
attention:
  format: float
