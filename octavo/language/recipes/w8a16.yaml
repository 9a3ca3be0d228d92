# Weight-only INT8. Activations and the KV cache stay in float.
linear:
  weight_only: true
attention:
  format: float
