# FP8 with static per-tensor activation scales.
linear:
  format: fp8
  scale: static
attention:
  format: fp8
  scale: head
  query: static
