"""Writers and readers of the export formats: `torch.export` programs, compressed-tensors and ONNX."""
