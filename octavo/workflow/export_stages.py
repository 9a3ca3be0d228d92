"""The resumable stages of `export` for each format: writing the files, and the self-check."""

import dataclasses
import functools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NotRequired, TypedDict

import torch

from octavo.ops.step import Sample
from octavo.quant.export.compressed_tensors import writer
from octavo.quant.export.compressed_tensors.compatibility import collect_export_warnings, require_exportable
from octavo.quant.export.onnx import compatibility as onnx_compatibility
from octavo.quant.export.onnx.verification import verify_model
from octavo.quant.export.onnx.writer import MODEL_FILE, EncoderHead, write_model
from octavo.quant.export.pt2.bucket import Bucket
from octavo.quant.export.pt2.program import MANIFEST, Program
from octavo.quant.export.pt2.verification import ExportMismatchError, verify_programs
from octavo.quant.graph.tracing import trace
from octavo.quant.lowering.lower import FAKE_QUANT_QLEVEL
from octavo.runtime.loader import load
from octavo.runtime.model import Model
from octavo.utils.output_directory import OutputDirectory, open_output_directory
from octavo.utils.text_io import PathLike

logger = logging.getLogger(__name__)

COMMON_OUTPUT_PATTERNS = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
CHECK_TOKENS = 72  # more than one page of the KV cache
CHECK_DECODE_STEPS = 3
CPU = torch.device("cpu")  # programs are exported on the CPU, so that they load on any machine


class ExportResult(TypedDict):
    folder: str
    format: str
    files: list[str]
    # Only for the format "pt2":
    qlevel: NotRequired[int]
    bucket: NotRequired[dict[str, Any] | None]
    # Only for "pt2" and "onnx":
    difference: NotRequired[float]
    # Only for "compressed-tensors":
    kv_scales: NotRequired[str | None]
    warnings: NotRequired[list[str]]


def export_compressed_tensors(model: Model, out: PathLike, *, kv_scales: str, overwrite: bool) -> ExportResult:
    """Write the model's artifact as a compressed-tensors checkpoint. `kv_scales` is "tensor" or "head"."""
    artifact = model.require_artifact()
    traced = trace(model.checkpoint.model)
    require_exportable(artifact.qparams, traced)
    with open_output_directory(
        out,
        job={"artifact": model.fingerprint, "format": "compressed-tensors", "kv_scales": kv_scales},
        overwrite=overwrite,
        manifest=writer.CONFIG_FILE,
        output_patterns=(*COMMON_OUTPUT_PATTERNS, writer.WEIGHTS_FILE),
    ) as output:
        directory = output.staging_directory
        output.require_free_space(artifact.nbytes)
        model.checkpoint.save_without_weights(directory)
        output.run_stage("weights", lambda: writer.write_weights(artifact, traced, directory, kv_scales=kv_scales))
        writer.update_config(
            artifact,
            traced,
            directory,
            has_tied_head=model.checkpoint.has_tied_head,
            attention_class=type(model.checkpoint.config).__name__.removesuffix("Config") + "Attention",
            kv_scales=kv_scales,
        )
        files = output.list_staged_files()
    return {
        "folder": str(out),
        "format": "compressed-tensors",
        "kv_scales": kv_scales if artifact.qparams.attentions else None,
        "warnings": collect_export_warnings(artifact.qparams, kv_scales),
        "files": files,
    }


def export_onnx(model: Model, out: PathLike, *, overwrite: bool) -> ExportResult:
    """Write an encoder's qlevel 2 graph as an ONNX model, and verify it in ONNX Runtime."""
    artifact = model.require_artifact()
    encoder = model.checkpoint.model
    onnx_compatibility.require_exportable(artifact, trace(encoder))
    model = Model.from_artifact(model.checkpoint, artifact, qlevel=FAKE_QUANT_QLEVEL, device=CPU, dtype=torch.float32)
    head = EncoderHead(encoder.output_type, pool=None if encoder.pooling is None else encoder.pooling.apply_masked)
    token_ids = _create_check_tokens(model)
    samples = [Sample(token_ids, second_segment=len(token_ids) // 2), Sample(token_ids[::2]), Sample(token_ids[::5])]
    with open_output_directory(
        out,
        job={"artifact": model.fingerprint, "format": "onnx"},
        overwrite=overwrite,
        manifest=MODEL_FILE,
        output_patterns=(*COMMON_OUTPUT_PATTERNS, MODEL_FILE),
    ) as output:
        path = output.staging_directory / MODEL_FILE
        output.require_free_space(artifact.nbytes)
        model.checkpoint.save_without_weights(output.staging_directory)
        logger.info("exporting %s", MODEL_FILE)
        output.run_stage("model", lambda: write_model(model.graph, head, path))
        logger.info("checking the model in ONNX Runtime")
        with _discard_progress_on_mismatch(output):
            difference = verify_model(path, model.graph, head, samples)
        files = output.list_staged_files()
    return {"folder": str(out), "format": "onnx", "difference": difference, "files": files}


def export_programs(model: Model, bucket: Bucket | None, out: PathLike, *, overwrite: bool) -> ExportResult:
    """Write and verify `.pt2` programs with the static shapes of `bucket`, or with dynamic shapes if it is None."""
    artifact = model.require_artifact()
    qlevel = model.qlevel
    assert qlevel is not None
    if model.device != CPU:
        model = Model.from_artifact(model.checkpoint, artifact, qlevel=qlevel, device=CPU, dtype=model.dtype)
    lowered = model.lowered
    fingerprint = model.fingerprint
    job = {"artifact": fingerprint, "format": "pt2", "qlevel": qlevel, "dtype": model.dtype, "bucket": bucket}
    with open_output_directory(
        out,
        job=job,
        overwrite=overwrite,
        manifest=MANIFEST,
        output_patterns=(*COMMON_OUTPUT_PATTERNS, MANIFEST),
    ) as output:
        program = Program(
            directory=output.staging_directory,
            qlevel=qlevel,
            dtype=model.dtype,
            bucket=bucket,
            cache=lowered.cache,
            source=artifact,
            fingerprint=fingerprint,
        )
        output.require_free_space(program.estimate_bytes(lowered))
        model.checkpoint.save_without_weights(program.directory)
        for name in program.names:
            logger.info("exporting %s.pt2", name)
            output.run_stage(name, functools.partial(program.write_program, name, lowered))
        program.write_listing_and_manifest(lowered)
        difference = output.run_stage("check", lambda: _check_programs(model, bucket, output))
        files = output.list_staged_files()
    return {
        "folder": str(out),
        "format": "pt2",
        "qlevel": qlevel,
        "bucket": None if bucket is None else dataclasses.asdict(bucket),
        "difference": difference,
        "files": files,
    }


def _check_programs(model: Model, bucket: Bucket | None, output: OutputDirectory) -> float:
    """Load the staged export as a user would, and return the relative error of its logits."""
    logger.info("checking the reloaded programs")
    reloaded = load(output.staging_directory, device=CPU)
    token_ids = _create_check_tokens(reloaded)
    num_decode_steps = min(CHECK_DECODE_STEPS, len(token_ids) - 1)
    with _discard_progress_on_mismatch(output):
        return verify_programs(
            reloaded.graph,
            model.lowered,
            bucket,
            compute_logits=lambda graph: reloaded.compute_logits(token_ids, graph, num_decode_steps),
        )


def _create_check_tokens(model: Model) -> list[int]:
    num_tokens = min(CHECK_TOKENS, model.limits.max_model_len)
    generator = torch.Generator().manual_seed(0)
    return torch.randint(model.limits.vocab_size, (num_tokens,), generator=generator).tolist()


@contextmanager
def _discard_progress_on_mismatch(output: OutputDirectory) -> Iterator[None]:
    """Prevent a repeated command from resuming with files that failed the self-check."""
    try:
        yield
    except ExportMismatchError:
        output.discard_progress()
        raise
