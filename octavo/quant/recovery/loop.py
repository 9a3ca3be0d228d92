"""A recovery from start to end: refit, train, evaluate, save and resume."""

import logging
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from octavo.errors import InputError
from octavo.quant.graph.folding import fold_float_weights
from octavo.quant.graph.traced_model import TracedModel
from octavo.quant.qparams import QParams
from octavo.quant.recovery.blockwise_model import BlockwiseModel
from octavo.quant.recovery.checkpointing import CheckpointManager
from octavo.quant.recovery.history import KLHistory
from octavo.quant.recovery.master_weights import create_frozen_weights, create_student_weights
from octavo.quant.recovery.refit import refit_weights
from octavo.quant.recovery.trainer import Trainer, TrainingConfig
from octavo.utils.distributed import get_rank_and_world_size
from octavo.utils.logging import track_progress

logger = logging.getLogger(__name__)


class RecoveryLoop:
    """Trains the artifact's `stored_weights` on `windows` ([num_windows, window_length]), on that tensor's device."""

    def __init__(
        self,
        traced: TracedModel,
        *,
        float_weights: Mapping[str, Tensor],
        stored_weights: Mapping[str, Tensor],
        qparams: QParams,
        windows: Tensor,
        config: TrainingConfig,
        dtype: torch.dtype,
    ) -> None:
        self._teacher_graph = traced
        self._student_graph = traced.with_gelu(qparams.gelu)
        self._float_weights = float_weights
        self._folded_weights = fold_float_weights(traced, float_weights, qparams)
        self._stored_weights = stored_weights
        self._qparams = qparams.with_tensors({key: value.to(windows.device) for key, value in qparams.tensors.items()})
        self._windows = windows
        self._config = config
        self._dtype = dtype

    def create_trainer(self, refitted_weights: Mapping[str, Tensor] | None = None) -> Trainer:
        """Create a trainer whose student starts as the artifact, with `refitted_weights` replacing its own."""
        initial_weights = {**self._stored_weights, **(refitted_weights or {})}
        student_weights = create_student_weights(
            self._student_graph, self._folded_weights, initial_weights, self._qparams, self._dtype
        )
        teacher_weights = create_frozen_weights(self._teacher_graph, self._float_weights, self._dtype)
        student = BlockwiseModel(self._student_graph, student_weights, self._qparams, self._dtype)
        teacher = BlockwiseModel(self._teacher_graph, teacher_weights, QParams(), self._dtype)
        student.shard_to(self._windows.device)
        teacher.shard_to(self._windows.device)
        return Trainer(student, teacher, self._windows, self._config)

    def run(self, held_out_windows: Tensor, checkpoints: CheckpointManager) -> KLHistory:
        """Train to the last step, starting from the latest checkpoint if there is one."""
        history = checkpoints.load_history()
        if history is None:
            trainer, history = self._start_training(held_out_windows)
            checkpoints.save(trainer, history)
            _log_history(history)
        else:
            _log_on_rank_zero(f"resuming after {history.last_step} steps")
            trainer = self.create_trainer()
            checkpoints.restore(trainer, history.last_step)

        num_steps = self._config.num_steps
        for step in track_progress(range(history.last_step, num_steps), "training"):
            trainer.compute_gradients(step)
            trainer.update_weights(step, initial_kl=history.kl_by_step[0])
            finished_steps = step + 1
            if finished_steps % self._config.save_interval == 0 or finished_steps == num_steps:
                history.kl_by_step[finished_steps] = trainer.evaluate_kl(held_out_windows)
                checkpoints.save(trainer, history)
                _log_history(history)
        return history

    def _start_training(self, held_out_windows: Tensor) -> tuple[Trainer, KLHistory]:
        """Start from the refitted weights if they lower the held-out KL, and otherwise from the artifact's."""
        input_kl = self.create_trainer().evaluate_kl(held_out_windows)
        if math.isinf(input_kl):
            raise InputError("the artifact or its float model produces NaN or infinity on the held-out text")
        if self._config.num_refit_windows > 0:
            trainer = self.create_trainer(self._refit_weights())
            refitted_kl = trainer.evaluate_kl(held_out_windows)
            if refitted_kl < input_kl:
                return trainer, KLHistory(input_kl, {0: refitted_kl})
            del trainer  # two trainers may not fit in memory
        return self.create_trainer(), KLHistory(input_kl, {0: input_kl})

    def _refit_weights(self) -> dict[str, Tensor]:
        config = self._config
        batch_count = math.ceil(min(config.num_refit_windows, len(self._windows)) / config.batch_size)
        # The last batches of the first epoch, so that the first training steps see other text.
        first_step = max(len(self._windows) // config.batch_size - batch_count, 0)
        steps = range(first_step, first_step + batch_count)
        window_batches = [config.select_local_windows(self._windows, step) for step in steps]
        return refit_weights(
            self._student_graph, self._folded_weights, self._stored_weights, self._qparams, window_batches, self._dtype
        )


def _log_history(history: KLHistory) -> None:
    step = history.last_step
    _log_on_rank_zero(f"step {step}: held-out KL {history.kl_by_step[step]:.4g} (input: {history.input_kl:.4g})")


def _log_on_rank_zero(message: str) -> None:
    rank, _ = get_rank_and_world_size()
    if rank == 0:
        logger.info(message)
