# FP8 with dynamic per-token activation scales.
linear:
  format: fp8
attention:
  format: fp8
  scale: head
  query: static
