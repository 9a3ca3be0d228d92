"""Commands that create or improve an artifact."""

from pathlib import Path
from typing import Annotated

from typer import Option

import octavo
from octavo import defaults
from octavo.cli import options, output
from octavo.cli.app import register_command
from octavo.cli.output import Result

PANEL = "Quantize"


@register_command(PANEL)
def calibrate(
    model: options.FloatModel,
    out: options.OutputDirectory,
    overwrite: options.Overwrite = False,
    recipe: options.Recipe = defaults.RECIPE,
    calibration: options.Calibration = None,
    calibration_samples: options.CalibrationSamples = None,
    calibration_ids: options.CalibrationIds = None,
    max_length: options.MaxLength = defaults.CALIBRATION_MAX_LENGTH,
    held_out: options.HeldOutData = None,
    qparams: Annotated[Path | None, Option(help="Apply this artifact's qparams instead of calibrating.")] = None,
    benchmark: options.Benchmark = None,
    columns: options.Columns = None,
    revision: options.Revision = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    tokenizer: options.Tokenizer = None,
) -> Result:
    """Quantize a float model, and write an artifact."""
    return octavo.calibrate(
        model=model,
        out=out,
        overwrite=overwrite,
        recipe=recipe,
        calibration=calibration,
        calibration_samples=calibration_samples,
        calibration_ids=calibration_ids,
        max_length=max_length,
        held_out=held_out,
        qparams=qparams,
        benchmark=benchmark,
        columns=options.parse_columns(columns),
        revision=revision,
        device=device,
        dtype=dtype,
        tokenizer=tokenizer,
    )


@register_command(PANEL, output.print_layers)
def inspect(
    artifact: options.Artifact,
    against: options.ReferenceModel = None,
    data: options.HeldOutData = None,
    samples: options.HeldOutSamples = defaults.HELD_OUT_SAMPLES,
    columns: options.Columns = None,
    out: Annotated[Path | None, Option(help="The HTML file. Default: ARTIFACT.html.")] = None,
    overwrite: options.Overwrite = False,
    device: options.Device = None,
    dtype: options.Dtype = None,
) -> Result:
    """Rank the layers by sensitivity, with their formats and sizes, and write an HTML report."""
    return octavo.inspect(
        artifact=artifact,
        against=against,
        data=data,
        samples=samples,
        columns=options.parse_columns(columns),
        out=out,
        overwrite=overwrite,
        device=device,
        dtype=dtype,
    )


@register_command(PANEL)
def mix(
    artifact: options.Artifact,
    out: Annotated[Path, Option(help="The YAML file for the recipe.")],
    overwrite: options.Overwrite = False,
    kl: Annotated[float | None, Option(help="Maximum KL divergence from float, on held-out data.")] = None,
    megabytes: Annotated[float | None, Option(help="Maximum size of the weights and qparams.")] = None,
    against: options.ReferenceModel = None,
    data: options.HeldOutData = None,
    samples: options.HeldOutSamples = defaults.HELD_OUT_SAMPLES,
    columns: options.Columns = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
) -> Result:
    """Write a mixed-precision recipe that keeps the most sensitive layers in float."""
    return octavo.mix(
        artifact=artifact,
        out=out,
        overwrite=overwrite,
        kl=kl,
        megabytes=megabytes,
        against=against,
        data=data,
        samples=samples,
        columns=options.parse_columns(columns),
        device=device,
        dtype=dtype,
    )


@register_command(PANEL)
def recover(
    artifact: options.Artifact,
    out: options.OutputDirectory,
    data: options.TextData,
    overwrite: options.Overwrite = False,
    held_out: Annotated[str | None, Option(help="Validation data. Default: the end of --data.")] = None,
    against: options.ReferenceModel = None,
    steps: Annotated[
        int | None, Option(help=f"Optimizer steps. Default: two epochs, up to {defaults.RECOVER_MAX_STEPS}.")
    ] = None,
    refit: Annotated[
        int, Option(help="Sequences for the least-squares refit before training; 0 skips it.")
    ] = defaults.RECOVER_REFIT_WINDOWS,
    batch: Annotated[int, Option(help="Global batch size, in sequences.")] = defaults.RECOVER_BATCH,
    window: options.Window = defaults.RECOVER_WINDOW,
    rate: Annotated[float, Option(help="Learning rate multiplier.")] = 1.0,
    seed: Annotated[int, Option(help="Seed of the data order.")] = 0,
    every: Annotated[
        int, Option(help="Validate and save a checkpoint every N steps.")
    ] = defaults.RECOVER_SAVE_INTERVAL,
    logits_dtype: Annotated[str | None, Option(help="Dtype of the training logits. Default: --dtype.")] = None,
    columns: options.Columns = None,
    device: options.Device = None,
    dtype: Annotated[str | None, Option(help="Default: bfloat16 if the device supports it, else float32.")] = None,
) -> Result:
    """Recover accuracy by quantization-aware distillation from the float model."""
    return octavo.recover(
        artifact=artifact,
        out=out,
        data=data,
        overwrite=overwrite,
        held_out=held_out,
        against=against,
        steps=steps,
        refit=refit,
        batch=batch,
        window=window,
        rate=rate,
        seed=seed,
        every=every,
        logits_dtype=logits_dtype,
        columns=options.parse_columns(columns),
        device=device,
        dtype=dtype,
    )
