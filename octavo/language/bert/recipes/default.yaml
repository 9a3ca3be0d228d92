# W8A8KV8. With static scales and no rotation, each GEMM's epilogue writes the next GEMM's INT8 input.
linear:
  scale: static
  smoothing: 0.75
  zero_point: true
attention:
  scale: channel
  query: static
