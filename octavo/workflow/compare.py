"""The `compare` command: the fidelity, size and speed of several recipes, against one evaluation of the float model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch

from octavo import defaults
from octavo.data import SAMPLE, DataSource
from octavo.errors import InputError, require_integers
from octavo.generators.generator import BatchingConfig
from octavo.runtime.loader import load
from octavo.runtime.quantize import RecipeSource, get_recipe_name, load_recipe
from octavo.utils.output_directory import open_output_directory, validate_output_directory
from octavo.utils.output_file import write_json, write_text
from octavo.utils.text_io import PathLike
from octavo.workflow.calibration_plan import CalibrationPlan, require_float_model
from octavo.workflow.common.benchmark_job import create_job_for_data, validate_job_options
from octavo.workflow.common.comparison_result import CompareResult
from octavo.workflow.common.fidelity import MAX_DECODER_SAMPLES
from octavo.workflow.common.html_report import render_comparison
from octavo.workflow.common.run_result import REPORT_FILE, RESULT_FILE
from octavo.workflow.compare_stages import Comparison

DEFAULT_TIMED_TOKENS = 32
_ARTIFACT_FILES = ("*.json", "*.safetensors")


def compare(
    model: Any,
    out: PathLike,
    *,
    recipes: str | Sequence[RecipeSource],
    data: DataSource | None = None,
    samples: int | None = None,
    benchmark: str | None = None,
    columns: Mapping[str, str] | None = None,
    calibration: DataSource | None = None,
    calibration_samples: int | None = None,
    calibration_ids: PathLike | None = None,
    max_length: int = defaults.CALIBRATION_MAX_LENGTH,
    max_new_tokens: int | None = None,
    timed_tokens: int | None = None,
    cache: str = defaults.CACHE,
    cache_tokens: int | None = None,
    sequences: int | None = None,
    step_tokens: int | None = None,
    device: str | torch.device | None = None,
    dtype: str | None = None,
    compile: bool = True,
    tokenizer: Any = None,
    revision: str | None = None,
    overwrite: bool = False,
) -> CompareResult:
    """Write an artifact per recipe, result.json and report.html to `out`. Repeating an interrupted call resumes it.

    Args:
        recipes: Shipped recipes' names, YAML files or dictionaries. A string is split at its commas.
        data: The evaluation data. The default is the bundled sample.
        samples: The number of rows to evaluate. The default is at most 64.
        timed_tokens: The maximum output length of the runs that measure speed. The default is 32.
        compile: Compile the models that `load` compiles by default. The other options are those of `run`.
    """
    validate_output_directory(out, overwrite=overwrite)
    validate_job_options(samples=samples, max_new_tokens=max_new_tokens, duration=None)
    require_integers(1, calibration_samples=calibration_samples, max_length=max_length, timed_tokens=timed_tokens)
    timed_tokens = timed_tokens or DEFAULT_TIMED_TOKENS
    named_recipes = _name_recipes(recipes)
    batching = BatchingConfig(cache=cache, cache_tokens=cache_tokens, sequences=sequences, step_tokens=step_tokens)
    float_model = load(model, device=device, dtype=dtype, tokenizer=tokenizer, revision=revision)
    require_float_model(float_model)
    architecture = float_model.checkpoint.architecture
    parsed_recipes = {name: load_recipe(architecture, recipe) for name, recipe in named_recipes.items()}
    job = create_job_for_data(
        float_model,
        benchmark=benchmark,
        data=SAMPLE if data is None else data,
        columns=columns,
        row_limit=samples or MAX_DECODER_SAMPLES,
        max_new_tokens=max_new_tokens,
        batching=batching,
    )
    calibration_plan = CalibrationPlan(
        float_model,
        calibration,
        has_evaluation_data=True,
        benchmark=benchmark,
        columns=columns,
        ids=calibration_ids,
        count=calibration_samples,
        max_length=max_length,
    )
    for recipe in parsed_recipes.values():
        calibration_plan.validate_recipe(float_model, recipe)

    identity = {
        **job.get_identity(job.create_settings("Offline"), is_timed=True),
        "list of recipes": {name: asdict(recipe) for name, recipe in parsed_recipes.items()},
        "calibration data": calibration_plan.sample_set,
        "timed output length or compile setting": [timed_tokens, compile],
    }
    artifact_patterns = [f"{_get_directory_name(name)}/{file}" for name in named_recipes for file in _ARTIFACT_FILES]
    with open_output_directory(
        out,
        job=identity,
        overwrite=overwrite,
        manifest=RESULT_FILE,
        output_patterns=[RESULT_FILE, REPORT_FILE, *artifact_patterns],
    ) as output:
        comparison = Comparison(job, output, calibration_plan, timed_tokens=timed_tokens, compile=compile)
        del float_model, job  # frees the float graph
        results = [
            comparison.evaluate_recipe(name, recipe, _get_directory_name(name))
            for name, recipe in named_recipes.items()
        ]
        task = comparison.job.task
        result = CompareResult(
            results=sorted(results, key=lambda recipe_result: recipe_result["kl"]),
            float=comparison.float_result,
            timed_tokens=comparison.output_limit,
            benchmark=task.benchmark.name,
            samples=task.sample_count,
            data=task.data,
            template=task.template,
            calibration=calibration_plan.sample_set.data,
            calibration_template=calibration_plan.sample_set.template,
            calibration_notice=calibration_plan.notice,
            **comparison.job.model.describe(),
            report=str(output.path / REPORT_FILE),
        )
        write_text(output.staging_directory / REPORT_FILE, render_comparison(result))
        write_json(output.staging_directory / RESULT_FILE, result)
    return result


def _name_recipes(recipes: str | Sequence[RecipeSource]) -> dict[str, RecipeSource]:
    """Name each recipe as provenance does. A dictionary's name ends with its position in `recipes`."""
    sources = [name.strip() for name in recipes.split(",") if name.strip()] if isinstance(recipes, str) else recipes
    if not sources:
        raise InputError("recipes is empty; list one or more, such as --recipes default,fp8")
    named_recipes: dict[str, RecipeSource] = {}
    for position, recipe in enumerate(sources, start=1):
        name = get_recipe_name(recipe) + (f"-{position}" if isinstance(recipe, dict) else "")
        if _get_directory_name(name) in map(_get_directory_name, named_recipes):
            raise InputError(f"two recipes have the name {name!r}; list each once, and give files different names")
        named_recipes[name] = recipe
    return named_recipes


def _get_directory_name(recipe_name: str) -> str:
    """Replace punctuation, so that the directory name is not a glob pattern, a hidden file or `result.json`."""
    return re.sub(r"[^\w-]", "-", recipe_name.lower())
