"""The training steps of a recovery. In a process group, every rank must make every call."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from octavo.ops.loss import kl_divergence
from octavo.quant.recovery.blockwise_model import BlockwiseModel
from octavo.quant.recovery.master_weights import MasterWeight
from octavo.utils.distributed import get_rank_and_world_size

WARMUP_FRACTION = 0.1  # of the steps; the learning rate then decays linearly to 0
ADAM_BETAS = (0.9, 0.99)
ADAM_EPSILON = 1e-14  # gradients in units of a weight's scale are far below Adam's default epsilon


@dataclass(frozen=True)
class TrainingConfig:
    num_steps: int
    batch_size: int  # windows per step, over all ranks
    lr_scale: float
    seed: int
    logits_dtype: torch.dtype
    num_refit_windows: int
    save_interval: int  # steps between evaluations, each of which saves a checkpoint

    def select_local_windows(self, windows: Tensor, step: int) -> Tensor:
        """Return this rank's part of the batch of `step`. Each epoch's order depends only on the seed and the epoch."""
        rank, world_size = get_rank_and_world_size()
        indices = []
        for position in range(step * self.batch_size + rank, (step + 1) * self.batch_size, world_size):
            epoch, offset = divmod(position, len(windows))
            generator = np.random.default_rng([self.seed % 2**64, epoch])  # NumPy rejects negative seeds
            indices.append(int(generator.permutation(len(windows))[offset]))
        return windows[indices]

    def get_lr_multiplier(self, step: int) -> float:
        warmup_steps = WARMUP_FRACTION * self.num_steps
        warmup = (step + 1) / (1 + warmup_steps)
        decay = (self.num_steps - step) / (self.num_steps - warmup_steps)
        return self.lr_scale * min(warmup, decay)


class Trainer:
    """Minimizes the KL divergence from `teacher` to `student` with Adam.

    Attributes:
        parameters: This rank's shard of each master weight, by parameter name.
    """

    def __init__(
        self, student: BlockwiseModel, teacher: BlockwiseModel, windows: Tensor, config: TrainingConfig
    ) -> None:
        self._student = student
        self._teacher = teacher
        self._windows = windows
        self._config = config
        _, self._world_size = get_rank_and_world_size()
        self._masters = {
            name: weight
            for block in student.blocks
            for name, weight in block.weights.items()
            if isinstance(weight, MasterWeight)
        }
        # FSDP replaces a module's parameter by the gathered one during a forward pass, so the shards are saved now.
        self.parameters = {name: master.tensor for name, master in self._masters.items()}
        parameter_groups = [{"params": [parameter]} for parameter in self.parameters.values()]
        self._optimizer = torch.optim.Adam(parameter_groups, betas=ADAM_BETAS, eps=ADAM_EPSILON, fused=True)
        # Adam would create its state at the first step, but a checkpoint is saved or loaded before that.
        for parameter in self.parameters.values():
            self._optimizer.state[parameter] = {
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
                "step": torch.zeros((), device=parameter.device),
            }

    def compute_gradients(self, step: int) -> float:
        """Run the forward and backward pass of `step`, and return the loss over all ranks."""
        windows = self._config.select_local_windows(self._windows, step)
        with torch.no_grad():
            teacher_head = self._teacher(windows)
        self._optimizer.zero_grad()
        loss = kl_divergence(self._student(windows), teacher_head, mean=True, logits_dtype=self._config.logits_dtype)
        loss.backward()
        mean_loss = loss.detach() / self._world_size
        if self._world_size > 1:
            distributed.all_reduce(mean_loss)
        return mean_loss.item()

    def update_weights(self, step: int, initial_kl: float) -> None:
        lr_multiplier = self._config.get_lr_multiplier(step)
        for master, parameter_group in zip(self._masters.values(), self._optimizer.param_groups):
            parameter_group["lr"] = lr_multiplier * master.get_peak_lr(initial_kl)
        self._optimizer.step()

    @torch.no_grad()
    def evaluate_kl(self, windows: Tensor) -> float:
        """Return the mean KL divergence on `windows`, with float32 logits. It is infinite if training has diverged."""
        batches = windows.split(self._config.batch_size // self._world_size)
        kl = torch.cat([kl_divergence(self._student(batch), self._teacher(batch)) for batch in batches]).mean()
        if self._world_size > 1:
            distributed.broadcast(kl, src=0)  # every rank must select the same best step
        return kl.nan_to_num(nan=math.inf, posinf=math.inf).clamp(min=0).item()

    def iter_stored_weights(self) -> Iterator[dict[str, Tensor]]:
        """Yield each block's trained weights, gathered from all ranks, in the form that an artifact stores."""
        for block in self._student.blocks:
            names = [name for name in block.weights if name in self._masters]
            yield {name: self._masters[name].to_stored(_gather_shards(self.parameters[name])) for name in names}

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        """Return the master weights and Adam's state. The tensors are the trainer's own, so loading is in place."""
        return {
            name: {"master": parameter.detach(), **self._optimizer.state[parameter]}
            for name, parameter in self.parameters.items()
        }


def _gather_shards(parameter: Any) -> Tensor:
    return parameter.detach().full_tensor() if distributed.is_initialized() else parameter.detach()
