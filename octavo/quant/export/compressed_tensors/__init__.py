"""compressed-tensors checkpoints, which transformers and vLLM load and llm-compressor writes."""
