"""The process group of a `torchrun` job."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import torch
from torch import distributed

BARRIER_TIMEOUT = timedelta(days=7)  # a rank may wait for another's whole shard of an accuracy run


def get_rank_and_world_size() -> tuple[int, int]:
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


@contextmanager
def synchronize_ranks(device: torch.device) -> Iterator[None]:
    """Run the block between two barriers, in a process group that is created if the caller has none."""
    _, world_size = get_rank_and_world_size()
    if world_size == 1:
        yield
        return
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))  # NCCL uses the current device
        if not distributed.is_initialized():
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=BARRIER_TIMEOUT)
            stack.callback(distributed.destroy_process_group)
        distributed.barrier()
        yield
        distributed.barrier()
