"""Eager fake quantization, for sensitivity analysis and training."""
