# W8A8KV8 with static symmetric scales, for accelerators without dynamic quantization or zero points.
linear:
  scale: static
  smoothing: 0.6
  hadamard: 64
attention:
  scale: channel
  query: static
