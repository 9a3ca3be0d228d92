"""The `recover` command: fine-tune an artifact to lower its KL divergence from the float model."""

import dataclasses
import math
import numbers
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor, distributed

from octavo import defaults
from octavo.data import DataSource
from octavo.errors import InputError, require_integers, require_positive
from octavo.language.checkpoint import Checkpoint
from octavo.quant.artifact.artifact import MANIFEST, Artifact
from octavo.quant.artifact.warnings import collect_warnings
from octavo.quant.calibration.writers import ARTIFACT_FILE_PATTERNS
from octavo.quant.graph.tracing import trace
from octavo.quant.recovery.checkpointing import CheckpointManager
from octavo.quant.recovery.loop import RecoveryLoop
from octavo.quant.recovery.resource_checks import estimate_peak_disk_bytes, require_training_memory
from octavo.quant.recovery.trainer import TrainingConfig
from octavo.runtime.loader import load
from octavo.runtime.model import Model
from octavo.utils.device import (
    disable_malloc_trim,
    get_device_name,
    get_fastest_dtype_name,
    resolve_device,
    resolve_dtype,
)
from octavo.utils.distributed import get_rank_and_world_size, synchronize_ranks
from octavo.utils.hashing import hash_tensors
from octavo.utils.output_directory import OutputDirectory, open_output_directory, validate_output_directory
from octavo.utils.safetensors_io import write_tensors
from octavo.utils.text_io import PathLike
from octavo.workflow.common.calibration_data import load_token_windows

DEFAULT_MAX_EPOCHS = 2
HELD_OUT_WINDOWS = 32
MAX_HELD_OUT_FRACTION = 0.25  # of a short text
SHARD_NAME = "weights.safetensors"


class RecoverResult(TypedDict):
    artifact: str
    data: str
    template: str
    steps: int  # of the weights that were kept
    kl_before: float
    kl: float
    history: dict[str, float | None]  # the held-out KL by step; None where training has diverged
    warnings: list[str]
    seconds: float
    device: str


class _RecoveryData(NamedTuple):
    training_windows: Tensor  # [num_windows, window_length] token ids
    held_out_windows: Tensor
    name: str
    template: str


def recover(
    artifact: Any,
    out: PathLike,
    *,
    data: DataSource,
    held_out: DataSource | None = None,
    against: Any = None,
    steps: int | None = None,
    refit: int = defaults.RECOVER_REFIT_WINDOWS,
    batch: int = defaults.RECOVER_BATCH,
    window: int = defaults.RECOVER_WINDOW,
    rate: float = 1.0,
    seed: int = 0,
    every: int = defaults.RECOVER_SAVE_INTERVAL,
    logits_dtype: str | None = None,
    columns: Mapping[str, str] | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    kv_format: str | None = None,
    tokenizer: Any = None,
    revision: str | None = None,
    overwrite: bool = False,
) -> RecoverResult:
    """Refit and fine-tune a decoder's artifact, and write the weights with the lowest held-out KL to `out`.

    Repeating an interrupted call resumes it from the last checkpoint.

    Args:
        artifact: An artifact directory, or a result of `load`.
        out: The new artifact's directory.
        data: The training text.
        held_out: The text that selects the best step. The default is the end of `data`, which is then not trained on.
        against: The float model. The default is the one that the artifact was calibrated from.
        steps: The number of training steps. The default is two epochs, and at most 120 steps.
        refit: The number of windows for the refit before training; 0 disables it.
        batch: Windows per step, over all ranks.
        window: Tokens per window.
        rate: Multiplies the learning rates.
        seed: Determines the order of the windows.
        every: Steps between evaluations, each of which saves a checkpoint.
        logits_dtype: The dtype of the logits in training. The default is `dtype`.
        columns: Maps the field `text` to a column of the data.
        device: See `load`, as for `kv_format`, `tokenizer` and `revision`.
        dtype: The compute dtype. The default is bfloat16 if the device has instructions for it.
        overwrite: Replace the files that Octavo wrote to `out` before.
    """
    start_time = time.perf_counter()
    rank, world_size = get_rank_and_world_size()
    validate_output_directory(out, overwrite=overwrite)
    require_integers(1, steps=steps, batch=batch, window=window, every=every)
    require_integers(0, refit=refit)
    require_positive(rate=rate)
    if not isinstance(seed, numbers.Integral):
        raise InputError(f"seed must be an integer, got {seed!r}")
    if batch % world_size != 0:
        raise InputError(f"batch ({batch}) must be a multiple of the number of ranks ({world_size})")
    if dtype is None and not isinstance(artifact, Model):
        dtype = get_fastest_dtype_name(resolve_device(device))
    model = load(artifact, device=device, dtype=dtype, kv_format=kv_format, tokenizer=tokenizer, revision=revision)
    input_artifact = model.require_artifact()
    model.require_decoder()
    qparams = input_artifact.qparams
    if not qparams.linears:
        raise InputError(f"{model.checkpoint.name} has no quantized weights to train")

    window_count = (steps or defaults.RECOVER_MAX_STEPS) * batch + refit
    text = _load_data(model, data, held_out, columns=columns, window_length=window, training_window_count=window_count)
    default_steps = min(defaults.RECOVER_MAX_STEPS, math.ceil(DEFAULT_MAX_EPOCHS * len(text.training_windows) / batch))
    config = TrainingConfig(
        num_steps=steps or default_steps,
        batch_size=batch,
        lr_scale=float(rate),
        seed=int(seed),
        logits_dtype=model.dtype if logits_dtype is None else resolve_dtype(logits_dtype, model.device),
        num_refit_windows=refit,
        save_interval=every,
    )
    traced = trace(model.checkpoint.model)
    require_training_memory(traced, qparams, model.device, world_size)
    float_checkpoint = model.load_float_checkpoint(against)
    resume_key = {
        "model": (model.fingerprint, float_checkpoint.fingerprint),
        "data set": hash_tensors([("training", text.training_windows), ("held_out", text.held_out_windows)]),
        "setting": dataclasses.asdict(config),
        "device or dtype": (model.device.type, model.dtype),
    }
    required_bytes = estimate_peak_disk_bytes(traced, qparams, input_artifact.nbytes)

    disable_malloc_trim()
    with synchronize_ranks(model.device), _open_shared_output(out, resume_key, required_bytes, overwrite) as output:
        loop = RecoveryLoop(
            traced,
            float_weights=float_checkpoint.weights,
            stored_weights=model.checkpoint.weights,
            qparams=qparams,
            windows=text.training_windows.to(model.device),
            config=config,
            dtype=model.dtype,
        )
        checkpoints = CheckpointManager(output)
        history = loop.run(text.held_out_windows.to(model.device), checkpoints)
        summary: dict[str, Any] = {
            "data": text.name,
            "steps": history.best_step or 0,
            "kl_before": history.input_kl,
            "kl": history.best_kl,
        }
        provenance = input_artifact.public_provenance | float_checkpoint.get_provenance()
        if history.best_step is not None:
            provenance["retrained"] = summary
        recovered = Artifact(input_artifact.weights, qparams, input_artifact.recipe, provenance)
        if rank == 0:
            _write_artifact(recovered, checkpoints.load_best_weights(history), model.checkpoint, output)

    warnings = collect_warnings(recovered, {})
    if history.best_step is None:
        warnings.insert(0, "no step lowered the held-out KL, so the weights are unchanged")
    return RecoverResult(
        artifact=str(out),
        data=text.name,
        template=text.template,
        steps=summary["steps"],
        kl_before=history.input_kl,
        kl=history.best_kl,
        history=history.to_json()["kl_by_step"],
        warnings=warnings,
        seconds=time.perf_counter() - start_time,
        device=get_device_name(model.device),
    )


def _load_data(
    model: Model,
    data: DataSource,
    held_out: DataSource | None,
    *,
    columns: Mapping[str, str] | None,
    window_length: int,
    training_window_count: int,
) -> _RecoveryData:
    """Read the training and held-out windows. Without `held_out`, the last windows of `data` are held out."""
    count = training_window_count + HELD_OUT_WINDOWS
    text = load_token_windows(model, data, window=window_length, count=count, columns=columns)
    windows = torch.tensor(text.windows)
    if held_out is not None:
        held_out_text = load_token_windows(
            model, held_out, window=window_length, count=HELD_OUT_WINDOWS, columns=columns
        )
        return _RecoveryData(windows, torch.tensor(held_out_text.windows), text.data, text.template)
    if len(windows) < 2:
        raise InputError(
            f"{text.data} fills only one window of {window_length} tokens, and one must be held out; "
            "pass more text, --held-out or a smaller --window"
        )
    held_out_count = min(HELD_OUT_WINDOWS, math.ceil(MAX_HELD_OUT_FRACTION * len(windows)))
    return _RecoveryData(windows[:-held_out_count], windows[-held_out_count:], text.data, text.template)


@contextmanager
def _open_shared_output(
    out: PathLike, resume_key: Mapping[str, object], required_bytes: int, overwrite: bool
) -> Iterator[OutputDirectory]:
    """Open, check and commit `out` on rank 0, and give the other ranks a copy of its paths and progress."""
    rank, world_size = get_rank_and_world_size()
    with ExitStack() as stack:
        broadcast_objects: list[Any] = [None]
        if rank == 0:
            output = stack.enter_context(
                open_output_directory(
                    out, job=resume_key, overwrite=overwrite, manifest=MANIFEST, output_patterns=ARTIFACT_FILE_PATTERNS
                )
            )
            CheckpointManager(output).delete_unrecorded_files()
            saved_bytes = sum(path.stat().st_size for path in output.scratch_directory.rglob("*") if path.is_file())
            output.require_free_space(required_bytes - saved_bytes)
            broadcast_objects = [output]
        if world_size > 1:
            distributed.broadcast_object_list(broadcast_objects, src=0)
        yield broadcast_objects[0]


def _write_artifact(
    artifact: Artifact, trained_weights: Mapping[str, Tensor], checkpoint: Checkpoint, output: OutputDirectory
) -> None:
    write_tensors(output.staging_directory / SHARD_NAME, {**artifact.weights, **trained_weights})
    checkpoint.save_without_weights(output.staging_directory)
    artifact.write_qparams_and_manifest(output.staging_directory, [SHARD_NAME])
