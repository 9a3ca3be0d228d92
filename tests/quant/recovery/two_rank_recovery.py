"""Saves each rank's loss, gradients and KL after a refit. Arguments: ARTIFACT DIRECTORY."""

import sys
from pathlib import Path

import torch

import octavo
from octavo.utils.distributed import get_rank_and_world_size, synchronize_ranks
from tests.quant.recovery.helpers import SHORT_RUN, create_trainer


def main():
    artifact, directory = map(Path, sys.argv[1:])
    rank, _ = get_rank_and_world_size()
    with synchronize_ranks(torch.device("cpu")):
        trainer = create_trainer(artifact, "cpu")
        loss = trainer.compute_gradients(step=0)
        gradients = {name: parameter.grad.full_tensor() for name, parameter in trainer.parameters.items()}
        shard_sizes = {name: parameter.to_local().numel() for name, parameter in trainer.parameters.items()}
        result = octavo.recover(artifact, directory / "two_ranks", **SHORT_RUN | {"steps": 1}, device="cpu")
    report = {"loss": loss, "gradients": gradients, "shard_sizes": shard_sizes, "refit_kl": result["history"]["0"]}
    torch.save(report, directory / f"rank{rank}.pt")


if __name__ == "__main__":
    main()
