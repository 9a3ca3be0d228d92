"""The artifact: quantized weights, qparams and their manifest."""
