"""The `calibrate` command: quantize a float model and write the artifact."""

import dataclasses
import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import torch

from octavo import defaults
from octavo.data import DataSource
from octavo.errors import InputError, require_integers
from octavo.quant.artifact.artifact import MANIFEST, Artifact
from octavo.quant.artifact.warnings import collect_warnings
from octavo.quant.calibration.pipeline import BlockwiseQuantizer, StoredQParamsQuantizer
from octavo.quant.calibration.resource_checks import estimate_artifact_bytes, require_calibration_memory
from octavo.quant.calibration.writers import ARTIFACT_FILE_PATTERNS, ShardWriter
from octavo.quant.export.formats import list_export_formats
from octavo.quant.graph.tracing import trace
from octavo.quant.recipe import Recipe
from octavo.runtime.loader import load
from octavo.runtime.model import Model
from octavo.runtime.quantize import (
    RecipeSource,
    create_calibrator,
    describe_calibration,
    get_recipe_name,
    load_recipe,
    needs_calibration_data,
    quantize_checkpoint,
)
from octavo.utils.device import get_device_name
from octavo.utils.hashing import hash_tensors
from octavo.utils.output_directory import open_output_directory, validate_output_directory
from octavo.utils.text_io import PathLike
from octavo.workflow.common.calibration_data import (
    NO_TEMPLATE,
    SampleSet,
    load_calibration_samples,
    load_held_out_samples,
)

logger = logging.getLogger(__name__)

HELD_OUT_SAMPLES = 4  # for the clipping warning
NO_DATA = SampleSet(samples=[], data="none", template=NO_TEMPLATE)


class CalibrateResult(TypedDict):
    """`revision` is None for a local model; `recipe` and `template` are None if `--qparams` does not record them."""

    artifact: str
    model: str
    revision: str | None
    recipe: str | None
    calibration: str
    data: str  # equal to `calibration`; every result that read data has this key
    template: str | None
    samples: int
    tokens: int
    export_formats: list[str]  # the values of `export --format` that accept the artifact
    warnings: list[str]
    seconds: float
    device: str


class _CalibrationJob(NamedTuple):
    quantizer: BlockwiseQuantizer
    recipe: dict[str, Any]
    provenance: dict[str, Any]
    inputs: object  # the samples or the stored qparams: an interrupted job resumes only if they are equal


def calibrate(
    model: Any,
    out: PathLike,
    *,
    calibration: DataSource | None = None,
    calibration_samples: int | None = None,
    calibration_ids: PathLike | None = None,
    max_length: int = defaults.CALIBRATION_MAX_LENGTH,
    held_out: DataSource | None = None,
    recipe: RecipeSource = defaults.RECIPE,
    qparams: PathLike | None = None,
    benchmark: str | None = None,
    columns: Mapping[str, str] | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    tokenizer: Any = None,
    revision: str | None = None,
    overwrite: bool = False,
) -> CalibrateResult:
    """Quantize a float model, and write the artifact to `out`. Repeating an interrupted call resumes it.

    Args:
        model: A hub name, a checkpoint directory, a transformers model, or a result of `load`.
        out: The artifact directory.
        calibration: The calibration data. The default is the benchmark's calibration split on the hub, or no data
            if the recipe observes no activation.
        calibration_samples: The number of samples to use, from the start of the data.
        calibration_ids: A file of row ids (feature indices for BERT) that selects the samples.
        max_length: Each sample is truncated to this many tokens.
        held_out: Data on which the static ranges are checked for clipping. The default is the bundled sample.
        recipe: A shipped recipe's name, a YAML file, or a dictionary.
        qparams: An artifact directory of this model. Its qparams are applied, and no data is read.
        benchmark: The benchmark whose prompt template formats the rows.
        columns: Maps the benchmark's fields to the data's column names.
        device: See `load`, as for `dtype`, `tokenizer` and `revision`.
        overwrite: Replace the files that Octavo wrote to `out` before.
    """
    start_time = time.perf_counter()
    validate_output_directory(out, overwrite=overwrite)
    require_integers(1, calibration_samples=calibration_samples, max_length=max_length)
    has_data_options = any(option is not None for option in (calibration, calibration_samples, calibration_ids))
    if qparams is not None and (has_data_options or recipe != defaults.RECIPE):
        raise InputError("--qparams uses the stored recipe and no data; remove --recipe and the --calibration options")
    float_model = load(model, device=device, dtype=dtype, tokenizer=tokenizer, revision=revision)
    if float_model.is_quantized:
        raise InputError(f"{float_model.checkpoint.name} is already an artifact; calibrate its float model")

    if qparams is not None:
        job = _prepare_stored_qparams(float_model, Path(qparams))
    else:
        parsed_recipe = load_recipe(float_model.checkpoint.architecture, recipe)
        calibration_set = held_out_set = NO_DATA
        if calibration is not None or needs_calibration_data(float_model, parsed_recipe):
            calibration_set = load_calibration_samples(
                float_model,
                calibration,
                benchmark=benchmark,
                columns=columns,
                ids=calibration_ids,
                count=calibration_samples,
                max_length=max_length,
            )
            held_out_set = load_held_out_samples(
                float_model, held_out, benchmark=benchmark, columns=columns, count=HELD_OUT_SAMPLES
            )
        job = _prepare_calibration(float_model, parsed_recipe, get_recipe_name(recipe), calibration_set, held_out_set)

    export_formats = list_export_formats(job.quantizer.schemes, job.quantizer.traced)
    logger.info("the artifact can be exported as: %s", ", ".join(export_formats))
    artifact = _write_artifact(float_model, job, out, overwrite=overwrite)
    provenance = artifact.provenance
    return CalibrateResult(
        artifact=str(out),
        model=provenance["model"],
        revision=provenance["revision"],
        recipe=provenance.get("recipe"),
        calibration=provenance["calibration"],
        data=provenance["calibration"],
        template=provenance.get("calibration_template"),
        samples=provenance["samples"],
        tokens=provenance["tokens"],
        export_formats=export_formats,
        warnings=collect_warnings(artifact, provenance["clipped"]),
        seconds=time.perf_counter() - start_time,
        device=get_device_name(float_model.device),
    )


def _prepare_calibration(
    model: Model, recipe: Recipe, recipe_name: str, calibration_set: SampleSet, held_out_set: SampleSet
) -> _CalibrationJob:
    calibrator = create_calibrator(model, recipe, calibration_set.samples, held_out_set.samples)
    require_calibration_memory(calibrator.traced, calibrator.schemes, calibrator.token_count, model.device, model.dtype)
    provenance = {
        **describe_calibration(calibration_set.samples),
        **model.checkpoint.get_provenance(),
        "recipe": recipe_name,
        "calibration": calibration_set.data,
        "calibration_template": calibration_set.template,
        "calibration_ids_hash": calibration_set.ids_hash,
    }
    return _CalibrationJob(
        quantizer=calibrator,
        recipe=dataclasses.asdict(recipe),
        provenance=provenance,
        inputs=(calibration_set.samples, held_out_set.samples),
    )


def _prepare_stored_qparams(model: Model, directory: Path) -> _CalibrationJob:
    checkpoint = model.checkpoint
    stored = Artifact.load(directory, weights=False)
    if stored.retrained:
        raise InputError(f"--qparams cannot reproduce {directory}: its weights were retrained by `recover`")
    if not checkpoint.matches_provenance(stored.provenance):
        raise InputError(
            f"the qparams in {directory} were calibrated on {stored.public_provenance.get('model')}, "
            f"and the weights of {checkpoint.name} differ from that model's"
        )
    return _CalibrationJob(
        quantizer=StoredQParamsQuantizer(trace(checkpoint.model), checkpoint.streamed, stored.qparams, model.device),
        recipe=stored.recipe,
        provenance=stored.public_provenance | checkpoint.get_provenance(),
        inputs=hash_tensors(sorted(stored.qparams.tensors.items())),
    )


def _write_artifact(model: Model, job: _CalibrationJob, out: PathLike, *, overwrite: bool) -> Artifact:
    """Run or resume `job` in `out`. The returned artifact has no weights: they are only on disk."""
    checkpoint = model.checkpoint
    resume_key = {
        "model": model.fingerprint,
        "recipe": job.recipe,
        "data set": job.inputs,
        "device or dtype": (model.device.type, model.dtype),
    }
    required_bytes = estimate_artifact_bytes(job.quantizer.traced, job.quantizer.schemes, checkpoint.parameter_shapes)
    with open_output_directory(
        out, job=resume_key, overwrite=overwrite, manifest=MANIFEST, output_patterns=ARTIFACT_FILE_PATTERNS
    ) as output:
        output.require_free_space(required_bytes)
        checkpoint.save_without_weights(output.staging_directory)  # first, so that a bad tokenizer fails before compute
        writer = ShardWriter(output)
        qparams = quantize_checkpoint(checkpoint, job.quantizer, writer)
        # With --qparams nothing is measured, so the stored clipped fractions are kept.
        provenance = job.provenance | {"clipped": job.provenance.get("clipped", writer.clipped_fractions)}
        artifact = Artifact({}, qparams, job.recipe, provenance)
        artifact.write_qparams_and_manifest(output.staging_directory, writer.shard_names)
    return artifact
