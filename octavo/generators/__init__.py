"""Inference engines that run a graph over a stream of requests: `Generator` for decoders, `Encoder` for encoders."""
