"""Saving and resuming a recovery, in the scratch directory of its output directory."""

import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch.distributed.checkpoint as dcp
from torch import Tensor

from octavo.quant.recovery.history import KLHistory
from octavo.quant.recovery.trainer import Trainer
from octavo.utils.distributed import get_rank_and_world_size
from octavo.utils.output_directory import OutputDirectory
from octavo.utils.safetensors_io import read_tensors, write_tensors


class CheckpointManager:
    """Keeps the latest training state and the best weights. Every rank must call `save` and `restore`.

    The training state is a distributed checkpoint, so a run can resume with another number of ranks.
    """

    def __init__(self, output: OutputDirectory) -> None:
        self._output = output
        self._rank, _ = get_rank_and_world_size()

    def load_history(self) -> KLHistory | None:
        """Return the history of an interrupted run, or None if there is nothing to resume."""
        saved = self._output.progress.get("history")
        return None if saved is None else KLHistory.from_json(saved)

    def restore(self, trainer: Trainer, step: int) -> None:
        directory = self._get_state_directory(step)
        with _translate_checkpoint_errors(directory):
            dcp.load(trainer.state_dict(), checkpoint_id=directory)

    def save(self, trainer: Trainer, history: KLHistory) -> None:
        """Save the state at the history's last step, record it, and only then delete what it supersedes."""
        step = history.last_step
        if history.best_step == step:
            self._save_best_weights(trainer, step)
        state_directory = self._get_state_directory(step)
        with _translate_checkpoint_errors(state_directory):
            dcp.save(trainer.state_dict(), checkpoint_id=state_directory)
        if self._rank == 0:
            self._output.save_progress(history=history.to_json())
            self.delete_unrecorded_files()

    def delete_unrecorded_files(self) -> None:
        """Delete superseded checkpoints, and any that an interrupted run did not finish. Only rank 0 may call this."""
        history = self.load_history()
        recorded_directories = set()
        if history is not None:
            recorded_directories.add(self._get_state_directory(history.last_step))
            if history.best_step is not None:
                recorded_directories.add(self._get_weights_directory(history.best_step))
        for pattern in ("state-*", "best-*"):
            for directory in set(self._output.scratch_directory.glob(pattern)) - recorded_directories:
                shutil.rmtree(directory)

    def load_best_weights(self, history: KLHistory) -> dict[str, Tensor]:
        """Return the trained weights of the best step. There are none if no step improves on the input artifact."""
        weights: dict[str, Tensor] = {}
        if history.best_step is not None:
            for path in sorted(self._get_weights_directory(history.best_step).glob("block-*.safetensors")):
                weights.update(read_tensors(path))
        return weights

    def _save_best_weights(self, trainer: Trainer, step: int) -> None:
        directory = self._get_weights_directory(step)
        for block_index, weights in enumerate(trainer.iter_stored_weights()):  # a collective operation
            if self._rank == 0:
                directory.mkdir(exist_ok=True)
                write_tensors(directory / f"block-{block_index:04}.safetensors", weights)

    def _get_state_directory(self, step: int) -> Path:
        return self._output.scratch_directory / f"state-{step}"

    def _get_weights_directory(self, step: int) -> Path:
        return self._output.scratch_directory / f"best-{step}"


@contextmanager
def _translate_checkpoint_errors(directory: Path) -> Iterator[None]:
    """Unwrap `CheckpointException`, a `BaseException` that hides a full disk or a signal inside a traceback."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="torch.distributed is .* single process")
            yield
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        if not isinstance(cause, Exception):  # KeyboardInterrupt or SystemExit
            raise cause from None
        # When a write fails, `torch.save` raises a RuntimeError while it handles the OSError.
        os_error = cause if isinstance(cause, OSError) else cause.__context__
        if isinstance(os_error, OSError):
            raise OSError(os_error.errno, os_error.strerror, str(directory)) from error
        raise OSError(f"cannot access the training checkpoint {directory}: {cause}") from error
