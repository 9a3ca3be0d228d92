"""Blockwise calibration: from a traced float model and samples to qparams and quantized weights."""
