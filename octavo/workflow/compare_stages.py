"""The resumable stages of the `compare` command."""

import functools
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from octavo.mlperf.loadgen.logs import ACCURACY_LOG, write_accuracy_log
from octavo.mlperf.metrics.scores import Scores
from octavo.runtime.loader import load
from octavo.runtime.model import Model
from octavo.runtime.quantize import RecipeSource
from octavo.utils.output_directory import OutputDirectory
from octavo.workflow.calibration_plan import CalibrationPlan
from octavo.workflow.common.benchmark_job import BenchmarkJob
from octavo.workflow.common.comparison_result import FloatResult, RecipeResult
from octavo.workflow.common.costs import compute_speedup, compute_throughput, count_model_bytes, time_engine_call
from octavo.workflow.common.examples import select_examples
from octavo.workflow.common.fidelity import FloatReference
from octavo.workflow.common.fidelity_statistics import summarize_fidelity

logger = logging.getLogger(__name__)

MAX_EXAMPLES_PER_RECIPE = 2


class Comparison:
    """Evaluates the float model on construction, and then one recipe at a time.

    Attributes:
        job: The float model, with the decoding options of the timed runs.
        output_limit: The output length of the timed runs, if it is shorter than the float model's outputs.
    """

    def __init__(
        self,
        job: BenchmarkJob,
        output: OutputDirectory,
        calibration_plan: CalibrationPlan,
        *,
        timed_tokens: int,
        compile: bool,
    ) -> None:
        self.job = job
        self.output_limit = None
        self._output = output
        self._calibration_plan = calibration_plan
        self._compile = compile

        responses, seconds = self._run_float_model("float outputs")
        self._full_responses = responses
        max_output_length = max(map(len, responses)) // np.dtype(job.benchmark.response_dtype).itemsize
        if job.decoding and max_output_length > timed_tokens:
            self.output_limit = timed_tokens
            self.job = replace(job, decoding=replace(job.decoding, max_new_tokens=timed_tokens))
            responses, seconds = self._run_float_model("float timing")
        self._float_scores = job.score_responses(responses)
        self.float_result = FloatResult(
            bytes=count_model_bytes(job.model),
            **compute_throughput(job, responses, seconds),
            scores=self._select_metrics(self._float_scores),
            bfloat16=output.run_stage("bfloat16 fidelity", lambda: self._reference.measure_bfloat16(self.job)),
        )

    def evaluate_recipe(self, name: str, recipe: RecipeSource, directory_name: str) -> RecipeResult:
        directory = self._output.staging_directory / directory_name

        def calibrate_recipe() -> list[str]:
            logger.info("%s: calibrating", name)
            return self._calibration_plan.write_artifact(self.job.model, recipe, directory)["warnings"]

        warnings = self._output.run_stage(f"calibration of {name}", calibrate_recipe)
        return self._output.run_stage(
            f"evaluation of {name}", lambda: self._evaluate_artifact(name, directory, warnings)
        )

    def _run_float_model(self, stage: str) -> tuple[list[bytes], float]:
        """Return the responses and the duration in seconds."""
        directory = self._output.scratch_directory / stage

        def save_responses() -> float:
            logger.info("running the float model")
            job = replace(self.job)  # its engine and KV cache are freed on return
            responses, seconds = time_engine_call(job, job.generate_responses)
            directory.mkdir(exist_ok=True)
            write_accuracy_log(directory / ACCURACY_LOG, responses)
            return seconds

        seconds = self._output.run_stage(stage, save_responses)
        return self.job.read_responses(directory), seconds

    @functools.cached_property
    def _reference(self) -> FloatReference:
        """Compute the float model's predictions on first use, and then replace `job.model` by an unlowered copy."""
        reference = FloatReference(self.job, self._full_responses)
        # Free the float graph. Calibration reads only the checkpoint.
        model = self.job.model
        unlowered_model = Model.from_checkpoint(model.checkpoint, device=model.device, dtype=model.dtype)
        self.job = replace(self.job, model=unlowered_model)
        return reference

    def _evaluate_artifact(self, name: str, directory: Path, warnings: list[str]) -> RecipeResult:
        logger.info("%s: evaluating", name)
        reference = self._reference
        compile = None if self._compile else False
        model = load(directory, device=self.job.model.device, dtype=self.job.model.dtype, compile=compile)
        job = replace(self.job, model=model)
        responses, seconds = time_engine_call(job, job.generate_responses)
        throughput = compute_throughput(job, responses, seconds)
        scores = job.score_responses(responses)
        fidelities = reference.measure(job, responses)
        return RecipeResult(
            recipe=name,
            **summarize_fidelity(fidelities),
            bytes=count_model_bytes(model),
            **throughput,
            speedup=compute_speedup(throughput, self.float_result),
            scores=self._select_metrics(scores),
            examples=select_examples(job.task, fidelities, self._float_scores, scores)[:MAX_EXAMPLES_PER_RECIPE],
            warnings=warnings if self.output_limit else [*warnings, *scores.warnings],
            **model.describe(),
            artifact=str(self._output.path / directory.name),
        )

    def _select_metrics(self, scores: Scores) -> dict[str, float]:
        """Return the metrics, or none if `output_limit` truncated the outputs that were scored."""
        return {} if self.output_limit else scores.metrics
