# MXFP8: one power-of-two scale per group of 32 values.
linear:
  format: mxfp8
attention:
  format: fp8
  scale: head
  query: static
