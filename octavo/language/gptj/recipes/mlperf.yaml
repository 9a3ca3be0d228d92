# The classic MLPerf recipe: min-max ranges, one SmoothQuant vector for attention and MLP, and an INT8 LM head.
linear:
  scale: static
  smoothing: 0.5
attention:
  scale: head
  query: static
head:
  format: int8
