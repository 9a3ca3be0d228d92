"""`load`: from a repository id, a directory or a transformers model to a `Model`."""

import os
from pathlib import Path
from typing import Any

import torch

from octavo import defaults
from octavo.errors import InputError
from octavo.language.checkpoint import Checkpoint
from octavo.language.config import QuantizationConfig
from octavo.language.provenance import get_recorded_revision
from octavo.quant.artifact.artifact import Artifact, is_artifact, open_artifact
from octavo.quant.export.compressed_tensors.reader import read_compressed_tensors
from octavo.quant.export.pt2.program import Program, is_program
from octavo.quant.graph.tracing import trace
from octavo.runtime.executable import ProgramExecutable
from octavo.runtime.model import Model
from octavo.utils.device import resolve_device, resolve_dtype
from octavo.utils.output_directory import require_complete
from octavo.utils.safetensors_io import map_tensors


def load(
    model: Any,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    qlevel: int | None = None,
    kv_format: str | None = None,
    tokenizer: Any = None,
    compile: bool | None = None,
    revision: str | None = None,
) -> Model:
    """Load a model for use in several calls.

    Args:
        model: A hub repository id; the directory of a float checkpoint, an artifact or an export; a transformers
            model; or a `Model`, which is returned as is.
        device: `cpu`, `cuda` or `cuda:N`. The default is the GPU if there is one.
        dtype: The dtype of float tensors. The default is float32 on a CPU and bfloat16 on a GPU.
        qlevel: The level, 1 to 4, that an artifact is lowered to. The default is 4.
        kv_format: `int8`, `fp8` or `float`, to override the format of an artifact's KV cache.
        tokenizer: A repository id, a path or a tokenizer, to use instead of the model's own.
        compile: Whether CPU engines run a compiled graph. By default, those of large INT8 models do.
        revision: The branch, tag or commit of a hub repository.
    """
    if isinstance(model, Model):
        _reject_options(
            "the model is already loaded",
            device=device,
            dtype=dtype,
            qlevel=qlevel,
            kv_format=kv_format,
            tokenizer=tokenizer,
            compile=compile,
            revision=revision,
        )
        return model
    target_device = resolve_device(device)
    _require_supported_gpu(target_device)
    target_dtype = resolve_dtype(dtype, target_device)

    if isinstance(model, str | os.PathLike) and is_program(Path(model)):
        program = Program.open(Path(model))
        _reject_options(
            f"{model} was exported with qlevel {program.qlevel}, dtype {program.dtype} and its KV cache format",
            qlevel=None if qlevel == program.qlevel else qlevel,
            dtype=None if target_dtype == program.dtype else dtype,
            kv_format=kv_format,
        )
        return Model(ProgramExecutable(Checkpoint.open(model, tokenizer, revision), program, target_device))

    checkpoint, artifact = _open_checkpoint(model, tokenizer, revision)
    if artifact is None:
        _reject_options(
            f"{checkpoint.name} is a float model; run `octavo calibrate` first",
            qlevel=qlevel,
            kv_format=None if kv_format == "float" else kv_format,
        )
        return Model.from_checkpoint(checkpoint, device=target_device, dtype=target_dtype)
    if kv_format is not None:
        artifact.qparams = artifact.qparams.with_kv_format(kv_format)
    return Model.from_artifact(
        checkpoint,
        artifact,
        qlevel=defaults.QLEVEL if qlevel is None else qlevel,
        device=target_device,
        dtype=target_dtype,
        compile=compile,
    )


def load_reference_decoder(against: Any, model: Model, *, dtype: str | torch.dtype | None, tokenizer: Any) -> Model:
    """Load `against`. The float model that `model` was calibrated from is loaded at its recorded revision."""
    if isinstance(against, Model):
        reference = against
    else:
        revision = get_recorded_revision(model.artifact.provenance, against) if model.artifact else None
        reference = load(against, device=model.device, dtype=dtype, tokenizer=tokenizer, revision=revision)
    reference.require_decoder()
    return reference


def _open_checkpoint(model: Any, tokenizer: Any, revision: str | None) -> tuple[Checkpoint, Artifact | None]:
    """Return the checkpoint and, unless it is a float model, its quantized weights and qparams."""
    if not isinstance(model, str | os.PathLike):
        _reject_options("the model is already in memory", revision=revision)
        return Checkpoint.from_transformers(model, tokenizer), None
    directory = Path(model)
    require_complete(directory)
    if is_artifact(directory):
        with open_artifact(directory) as artifact:  # verifies the checksums in the background
            return Checkpoint.open(model, tokenizer, revision), artifact
    checkpoint = Checkpoint.open(model, tokenizer, revision)
    if checkpoint.quantization_config is None:
        return checkpoint, None
    return checkpoint, _read_quantized_checkpoint(checkpoint, checkpoint.quantization_config)


def _read_quantized_checkpoint(checkpoint: Checkpoint, config: QuantizationConfig) -> Artifact:
    tensors = map_tensors(checkpoint.list_stored_tensors())
    try:
        artifact = read_compressed_tensors(config.value, tensors, trace(checkpoint.model), checkpoint.name)
    except InputError as error:
        raise InputError(f"cannot apply the config's {config.key}: {error}") from error
    artifact.provenance |= {"model": checkpoint.public_name, "revision": checkpoint.revision}
    if getattr(checkpoint.config, "retrained", False):
        artifact.provenance["retrained"] = True
    return artifact


def _require_supported_gpu(device: torch.device) -> None:
    if device.type == "cuda":
        from octavo.ops.triton.device import require_supported_device  # deferred: it imports Triton

        require_supported_device(device)


def _reject_options(reason: str, **options: object) -> None:
    """Raise `InputError` if any of `options` is not None."""
    names = [name for name, value in options.items() if value is not None]
    if names:
        raise InputError(f"cannot set {', '.join(names)}: {reason}")
