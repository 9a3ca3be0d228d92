"""The calibration driver: quantizes a checkpoint block by block, into memory or into an output directory."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from octavo.errors import InputError
from octavo.language.checkpoint import Checkpoint
from octavo.language.registry import Architecture
from octavo.ops.step import Sample
from octavo.quant.artifact.artifact import Artifact
from octavo.quant.calibration.block import BlockResult
from octavo.quant.calibration.pipeline import BlockwiseCalibrator, BlockwiseQuantizer
from octavo.quant.calibration.scheme_assignment import assign_schemes, needs_data
from octavo.quant.calibration.writers import BlockWriter, InMemoryWriter
from octavo.quant.graph.tracing import trace
from octavo.quant.qparams import QParams, flatten_qparams
from octavo.quant.recipe import Recipe
from octavo.runtime.model import Model
from octavo.utils.logging import track_progress
from octavo.utils.text_io import PathLike
from octavo.version import __version__

RecipeSource = PathLike | dict[str, Any]  # a shipped recipe's name, a YAML file, or the content of one


def load_recipe(architecture: Architecture, recipe: RecipeSource) -> Recipe:
    if isinstance(recipe, dict):
        return Recipe.parse(recipe)
    shipped_recipes = architecture.list_recipes()
    if isinstance(recipe, str) and recipe in shipped_recipes:
        return Recipe.read(shipped_recipes[recipe])
    if not Path(recipe).exists():
        raise InputError(
            f"the recipe {str(recipe)!r} is neither a file nor a shipped recipe of this architecture: "
            f"{', '.join(sorted(shipped_recipes))}"
        )
    return Recipe.read(Path(recipe))


def get_recipe_name(recipe: RecipeSource) -> str:
    """Return the name that provenance records: a shipped recipe's, a file's base name, or "custom"."""
    return "custom" if isinstance(recipe, dict) else Path(recipe).name


def needs_calibration_data(model: Model, recipe: Recipe) -> bool:
    """Return whether calibrating the float `model` with `recipe` observes any activation."""
    return needs_data(assign_schemes(trace(model.checkpoint.model), recipe))


def create_calibrator(
    model: Model, recipe: Recipe, samples: Sequence[Sample], held_out: Sequence[Sample] = ()
) -> BlockwiseCalibrator:
    """Validate `recipe` against the float `model`, and prepare its calibration. Reads no weights."""
    traced = trace(model.checkpoint.model)
    return BlockwiseCalibrator(
        traced,
        model.checkpoint.streamed,
        assign_schemes(traced, recipe),
        samples=samples,
        held_out=held_out,
        device=model.device,
        dtype=model.dtype,
    )


def describe_calibration(samples: Sequence[Sample]) -> dict[str, Any]:
    """Return the provenance entries that every calibrated artifact has."""
    return {"octavo": __version__, "samples": len(samples), "tokens": sum(len(sample.tokens) for sample in samples)}


def quantize_checkpoint(checkpoint: Checkpoint, quantizer: BlockwiseQuantizer, writer: BlockWriter) -> QParams:
    """Quantize the blocks that `writer` does not have yet, pass each to it, and return the qparams of all blocks."""
    finished_block_count = writer.block_count
    finished_qparams = quantizer.schemes.with_tensors(writer.load_qparams_tensors())
    for block_index, block in enumerate(track_progress(quantizer.blocks, "calibrating")):
        if block_index < finished_block_count:
            quantizer.skip_block(block, finished_qparams, functools.partial(writer.load_block_weights, block_index))
        else:
            # No variable holds the result, so that it is freed before the next block is loaded.
            _write_block(checkpoint, quantizer.quantize_block(block), writer)
    qparams = quantizer.schemes.with_tensors(writer.load_qparams_tensors())
    qparams.validate()
    return qparams


def quantize_in_memory(model: Model, recipe: Recipe, samples: Sequence[Sample]) -> Model:
    """Calibrate the float `model` on `samples`, and return the quantized model at qlevel 4. Writes no file."""
    writer = InMemoryWriter()
    qparams = quantize_checkpoint(model.checkpoint, create_calibrator(model, recipe, samples), writer)
    artifact = Artifact(writer.weights, qparams, dataclasses.asdict(recipe), describe_calibration(samples))
    return Model.from_artifact(model.checkpoint, artifact, device=model.device, dtype=model.dtype)


def _write_block(checkpoint: Checkpoint, result: BlockResult, writer: BlockWriter) -> None:
    weights = checkpoint.select_stored_weights(result.changed_weights, result.unchanged_weights)
    # Copied, because the layers of a group share tensors and safetensors rejects shared storage.
    qparams_tensors = {key: tensor.to("cpu", copy=True) for key, tensor in flatten_qparams(result.qparams).items()}
    writer.write_block(weights, qparams_tensors, result.clipped_fractions)
