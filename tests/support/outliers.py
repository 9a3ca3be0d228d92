"""A tiny Llama with one activation outlier."""

import octavo
from tests import tiny

OUTLIER_LAYER = "model.layers.2.mlp.down_proj"
OUTLIER_CHANNEL = 5
OUTLIER_FACTOR = 1000


def calibrate_outlier_model(directory):
    """Save a model with one huge input channel in OUTLIER_LAYER. Returns its directory and its unsmoothed artifact."""
    model = tiny.build_model("llama", num_hidden_layers=4)
    mlp = model.model.layers[2].mlp
    mlp.up_proj.weight.data[OUTLIER_CHANNEL] *= OUTLIER_FACTOR
    mlp.down_proj.weight.data[:, OUTLIER_CHANNEL] /= OUTLIER_FACTOR
    float_directory = tiny.save_checkpoint(model, directory / "float")
    recipe = {"linear": {"smoothing": 0}}
    octavo.calibrate(float_directory, directory / "int8", calibration="sample", calibration_samples=8, recipe=recipe)
    return float_directory, directory / "int8"
