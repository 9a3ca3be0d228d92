"""Commands that compare a quantized model with float."""

from pathlib import Path
from typing import Annotated

from typer import Option

import octavo
from octavo import defaults
from octavo.cli import evaluation_output, options
from octavo.cli.app import register_command
from octavo.cli.output import Result
from octavo.errors import InputError

PANEL = "Evaluate"


@register_command(PANEL, evaluation_output.print_run)
def run(
    model: options.FloatModel,
    out: options.OutputDirectory,
    overwrite: options.Overwrite = False,
    data: options.Data = None,
    samples: options.Samples = None,
    benchmark: options.Benchmark = None,
    columns: options.Columns = None,
    recipe: options.Recipe = defaults.RECIPE,
    calibration: options.Calibration = None,
    calibration_samples: options.CalibrationSamples = None,
    calibration_ids: options.CalibrationIds = None,
    max_length: options.MaxLength = defaults.CALIBRATION_MAX_LENGTH,
    max_kl: Annotated[
        float | None, Option(help="Fail if the KL divergence from the float model exceeds this, in nats.")
    ] = None,
    duration: Annotated[
        float, Option(help="Minimum duration of the performance run, in seconds.")
    ] = defaults.RUN_DURATION_SECONDS,
    max_new_tokens: options.MaxNewTokens = None,
    cache: options.Cache = defaults.CACHE,
    cache_tokens: options.CacheTokens = None,
    sequences: options.Sequences = None,
    step_tokens: options.StepTokens = None,
    revision: options.Revision = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    qlevel: options.Qlevel = None,
    kv_format: options.KvFormat = None,
    compile: options.Compile = None,
    tokenizer: options.Tokenizer = None,
) -> Result:
    """Calibrate, compare fidelity, accuracy, size and speed with float, and give a verdict. Exits 1 if it is fail."""
    return octavo.run(
        model=model,
        out=out,
        overwrite=overwrite,
        data=data,
        samples=samples,
        benchmark=benchmark,
        columns=options.parse_columns(columns),
        recipe=recipe,
        calibration=calibration,
        calibration_samples=calibration_samples,
        calibration_ids=calibration_ids,
        max_length=max_length,
        max_kl=max_kl,
        duration=duration,
        max_new_tokens=max_new_tokens,
        cache=cache,
        cache_tokens=cache_tokens,
        sequences=sequences,
        step_tokens=step_tokens,
        revision=revision,
        device=device,
        dtype=dtype,
        qlevel=qlevel,
        kv_format=kv_format,
        compile=compile,
        tokenizer=tokenizer,
    )


@register_command(PANEL, evaluation_output.print_comparison)
def compare(
    model: options.FloatModel,
    out: options.OutputDirectory,
    recipes: Annotated[
        str, Option(metavar="A,B,...", help=f"YAML files, or any of: {', '.join(options.RECIPE_NAMES)}.")
    ],
    overwrite: options.Overwrite = False,
    data: options.HeldOutData = None,
    samples: Annotated[
        int | None, Option(help="Use only the first N rows. Default: 64.", rich_help_panel=options.DATA_PANEL)
    ] = None,
    benchmark: options.Benchmark = None,
    columns: options.Columns = None,
    calibration: options.Calibration = None,
    calibration_samples: options.CalibrationSamples = None,
    calibration_ids: options.CalibrationIds = None,
    max_length: options.MaxLength = defaults.CALIBRATION_MAX_LENGTH,
    max_new_tokens: options.MaxNewTokens = None,
    timed_tokens: Annotated[
        int | None,
        Option(help="Maximum output length when measuring speed. Default: 32.", rich_help_panel=options.ENGINE_PANEL),
    ] = None,
    cache: options.Cache = defaults.CACHE,
    cache_tokens: options.CacheTokens = None,
    sequences: options.Sequences = None,
    step_tokens: options.StepTokens = None,
    revision: options.Revision = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    compile: Annotated[
        bool, Option(help="Compile large INT8 models for the CPU with Inductor.", rich_help_panel=options.MODEL_PANEL)
    ] = True,
    tokenizer: options.Tokenizer = None,
) -> Result:
    """Calibrate several recipes, and compare their fidelity, size and speed in one table and one report."""
    return octavo.compare(
        model=model,
        out=out,
        recipes=recipes,
        overwrite=overwrite,
        data=data,
        samples=samples,
        benchmark=benchmark,
        columns=options.parse_columns(columns),
        calibration=calibration,
        calibration_samples=calibration_samples,
        calibration_ids=calibration_ids,
        max_length=max_length,
        max_new_tokens=max_new_tokens,
        timed_tokens=timed_tokens,
        cache=cache,
        cache_tokens=cache_tokens,
        sequences=sequences,
        step_tokens=step_tokens,
        revision=revision,
        device=device,
        dtype=dtype,
        compile=compile,
        tokenizer=tokenizer,
    )


@register_command(PANEL, evaluation_output.print_gate)
def gate(
    model: options.Model,
    baseline: Annotated[Path, Option(help="The JSON file of per-sample scores that --update wrote.")],
    data: options.TextData,
    update: Annotated[bool, Option("--update", help="Store this model's scores as the baseline.")] = False,
    junit: Annotated[Path | None, Option(help="Write a JUnit XML report to this file.")] = None,
    tolerances: Annotated[
        list[str] | None,
        Option(
            "--tolerance",
            metavar="METRIC=FRACTION",
            help="The relative change that passes: kl=0.3 or f1=1%. Default: 20% for kl, 0.5% for a score.",
        ),
    ] = None,
    against: options.ReferenceModel = None,
    kl: Annotated[bool, Option(help="Gate the KL divergence from the float model.")] = True,
    samples: options.Samples = None,
    benchmark: options.Benchmark = None,
    columns: options.Columns = None,
    max_new_tokens: options.MaxNewTokens = None,
    cache: options.Cache = defaults.CACHE,
    cache_tokens: options.CacheTokens = None,
    sequences: options.Sequences = None,
    step_tokens: options.StepTokens = None,
    revision: options.Revision = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    qlevel: options.Qlevel = None,
    kv_format: options.KvFormat = None,
    compile: options.Compile = None,
    tokenizer: options.Tokenizer = None,
) -> Result:
    """Test a model's scores and KL divergence against a stored baseline. Exits 1 on a regression."""
    return octavo.gate(
        model=model,
        baseline=baseline,
        data=data,
        update=update,
        junit=junit,
        tolerances=_parse_tolerances(tolerances),
        against=against,
        kl=kl,
        samples=samples,
        benchmark=benchmark,
        columns=options.parse_columns(columns),
        max_new_tokens=max_new_tokens,
        cache=cache,
        cache_tokens=cache_tokens,
        sequences=sequences,
        step_tokens=step_tokens,
        revision=revision,
        device=device,
        dtype=dtype,
        qlevel=qlevel,
        kv_format=kv_format,
        compile=compile,
        tokenizer=tokenizer,
    )


def _parse_tolerances(pairs: list[str] | None) -> dict[str, float]:
    """Convert the values of `--tolerance METRIC=FRACTION` to a mapping."""
    tolerances = {}
    for pair in pairs or ():
        metric, _, text = pair.partition("=")
        try:
            tolerances[metric] = float(text[:-1]) / 100 if text.endswith("%") else float(text)
        except ValueError:
            raise InputError(f"--tolerance takes METRIC=FRACTION, such as kl=0.3 or f1=1%; got {pair!r}") from None
    return tolerances
