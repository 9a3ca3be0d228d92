"""Quantization algorithms on tensors, independent of FX."""
