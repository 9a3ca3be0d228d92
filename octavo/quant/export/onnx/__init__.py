"""Encoders as ONNX models with QuantizeLinear and DequantizeLinear nodes."""
