import os
from pathlib import Path

import pytest
import torch

# Triton reads this variable when it is imported, so it is set before the imports below.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # the workers and their subprocesses share the cores
    torch.set_num_threads(1)

import octavo
from tests import tiny


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory) -> dict[str, Path]:
    """A tiny random float checkpoint of each architecture."""
    return {
        name: tiny.save_checkpoint(tiny.build_model(name), tmp_path_factory.mktemp(name)) for name in tiny.ARCHITECTURES
    }


@pytest.fixture(scope="session")
def artifacts(checkpoints, tmp_path_factory) -> dict[str, Path]:
    """Each of `checkpoints`, calibrated with the default recipe."""
    directories = {name: tmp_path_factory.mktemp("artifacts") / name for name in checkpoints}
    for name, directory in directories.items():
        octavo.calibrate(checkpoints[name], directory, calibration="sample", calibration_samples=8)
    return directories
