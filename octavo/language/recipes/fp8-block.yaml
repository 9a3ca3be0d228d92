# Block FP8: 1 x 128 groups for activations, and 128 x 128 blocks for weights.
linear:
  format: fp8-block
attention:
  format: fp8
  scale: head
  query: static
