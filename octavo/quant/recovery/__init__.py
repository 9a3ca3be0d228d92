"""Quantization-aware distillation of an artifact, with its float model as the teacher."""
