"""The `export` command: write an artifact as `torch.export` programs, a compressed-tensors checkpoint or ONNX."""

from pathlib import Path
from typing import Any

import torch

from octavo import defaults
from octavo.errors import InputError, require_choice, require_integers
from octavo.ops.step import CACHE_TYPES
from octavo.quant.export.compressed_tensors.schemes import KV_CACHE_FIELDS
from octavo.quant.export.formats import EXPORT_FORMATS
from octavo.quant.export.pt2.bucket import Bucket
from octavo.quant.export.pt2.program import DYNAMIC_SHAPE_QLEVEL
from octavo.runtime.loader import load
from octavo.runtime.model import Model
from octavo.utils.output_directory import validate_output_directory
from octavo.utils.text_io import PathLike
from octavo.workflow.export_stages import CPU, ExportResult, export_compressed_tensors, export_onnx, export_programs

DEFAULT_KV_SCALES = "tensor"  # per-head scales load only on vLLM's FlashAttention 3 backend


def export(
    artifact: Any,
    out: PathLike,
    *,
    format: str = defaults.EXPORT_FORMAT,
    qlevel: int | None = None,
    cache: str = defaults.CACHE,
    tokens: int | None = None,
    sequences: int | None = None,
    context: int | None = None,
    dtype: str | torch.dtype | None = None,
    kv_format: str | None = None,
    kv_scales: str | None = None,
    tokenizer: Any = None,
    device: str | torch.device | None = None,
    revision: str | None = None,
    overwrite: bool = False,
) -> ExportResult:
    """Export `artifact` to the directory `out`. Repeating an interrupted call resumes it.

    Args:
        format: "pt2", "compressed-tensors" or, for an encoder, "onnx".
        qlevel: 4, the default, gives one program with dynamic shapes. 1 to 3 give programs with static shapes.
        cache: The KV-cache layout of static-shape programs, "paged" or "preallocated".
        tokens: The row count of the static-shape prefill program, or of an encoder's program.
        sequences: The row count of the static-shape decode program.
        context: The maximum sequence length of static-shape programs.
        kv_scales: For compressed-tensors, one FP8 KV-cache scale per "tensor", the default, or per "head".
        device: Has no effect, because exports do not depend on a device.
    """
    export_format = str(format).lower()
    require_choice("format", export_format, EXPORT_FORMATS)
    require_choice("cache", cache, CACHE_TYPES)
    if kv_scales is not None:
        require_choice("kv_scales", kv_scales, KV_CACHE_FIELDS)
        if export_format != "compressed-tensors":
            raise InputError(f"--kv-scales applies only to compressed-tensors, not to {export_format}")
    require_integers(1, tokens=tokens, sequences=sequences, context=context)
    validate_output_directory(out, overwrite=overwrite)

    model = load(
        artifact,
        device=None if isinstance(artifact, Model) else CPU,
        dtype=dtype,
        qlevel=qlevel,
        kv_format=kv_format,
        tokenizer=tokenizer,
        revision=revision,
    )
    model.require_artifact()
    if Path(model.checkpoint.name).resolve() == Path(out).resolve():
        raise InputError(f"--out {out} is the artifact that is being exported; choose another directory")
    has_static_shapes = model.qlevel != DYNAMIC_SHAPE_QLEVEL
    if export_format != "pt2" and has_static_shapes:
        raise InputError(f"--qlevel {model.qlevel} does not apply to {export_format}; it selects the graph of pt2")
    if not has_static_shapes and any(size is not None for size in (tokens, sequences, context)):
        raise InputError("--tokens, --sequences and --context apply only to pt2 programs at qlevels 1 to 3")

    if export_format == "onnx":
        if dtype is not None and model.dtype != torch.float32:
            raise InputError(f"--dtype {dtype} does not apply to onnx, whose float tensors are float32")
        return export_onnx(model, out, overwrite=overwrite)
    if export_format == "compressed-tensors":
        return export_compressed_tensors(model, out, kv_scales=kv_scales or DEFAULT_KV_SCALES, overwrite=overwrite)
    bucket = None
    if has_static_shapes:
        bucket = _resolve_bucket(model, tokens=tokens, sequences=sequences, context=context, cache=cache)
    return export_programs(model, bucket, out, overwrite=overwrite)


def _resolve_bucket(
    model: Model, *, tokens: int | None, sequences: int | None, context: int | None, cache: str
) -> Bucket:
    """Return the static shapes, with the model's default for each size that is None."""
    default_context = min(defaults.EXPORT_CONTEXT, model.limits.max_model_len)
    default_tokens = defaults.EXPORT_PREFILL_TOKENS if model.is_causal else default_context
    config = model.checkpoint.config
    has_dynamic_rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "dynamic"
    if has_dynamic_rope:  # beyond this length its frequencies depend on the prompt length, which is not an input
        default_context = min(default_context, config.max_position_embeddings)
        if (context or default_context) > config.max_position_embeddings:
            raise InputError(
                f"--context {context} exceeds max_position_embeddings ({config.max_position_embeddings}), the limit of "
                "static-shape programs with dynamic RoPE scaling; use qlevel 4"
            )
    return Bucket(
        tokens=int(tokens or default_tokens),
        sequences=int(sequences or defaults.EXPORT_SEQUENCES),
        context=int(context or default_context),
        cache=cache,
    )
