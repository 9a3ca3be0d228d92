"""Small artifacts and trainers for the recovery tests."""

import torch

import octavo
from octavo.quant.graph.tracing import trace
from octavo.quant.recovery.loop import RecoveryLoop
from octavo.quant.recovery.trainer import TrainingConfig
from tests import tiny

WINDOWS = torch.tensor(tiny.sample_prompts(*[40] * 6))
SHORT_RUN = {"data": "sample", "steps": 6, "every": 2, "window": 32, "refit": 32, "dtype": "float32"}
CONFIG = TrainingConfig(
    num_steps=5, batch_size=4, lr_scale=1.0, seed=0, logits_dtype=torch.float32, num_refit_windows=0, save_interval=5
)


def calibrate_artifact(model, out, recipe):
    octavo.calibrate(model, out, calibration="sample", calibration_samples=4, max_length=128, recipe=recipe)
    return out


def create_trainer(artifact, device=None):
    model = octavo.load(artifact, dtype="float32", device=device)
    loop = RecoveryLoop(
        trace(model.checkpoint.model),
        float_weights=model.load_float_checkpoint().weights,
        stored_weights=model.checkpoint.weights,
        qparams=model.artifact.qparams,
        windows=WINDOWS.to(model.device),
        config=CONFIG,
        dtype=torch.float32,
    )
    return loop.create_trainer()
