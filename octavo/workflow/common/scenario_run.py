"""One scenario of a submission: its performance, accuracy and compliance runs, and the checks of their logs."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TypedDict

from octavo.errors import InputError
from octavo.mlperf.loadgen.logs import ACCURACY_LOG, read_accuracy_log, read_detail_log
from octavo.mlperf.loadgen.settings import LoadGenSettings
from octavo.mlperf.metrics.scores import Scores
from octavo.mlperf.submission import compliance
from octavo.mlperf.submission.documentation import SubmittedModel, write_scenario_documentation
from octavo.mlperf.submission.layout import (
    ACCURACY_DIRECTORY,
    MEASUREMENTS,
    PERFORMANCE_DIRECTORY,
    copy_scenario_results,
)
from octavo.mlperf.submission.plan import SubmissionPlan
from octavo.mlperf.verdict import list_missed_bounds
from octavo.utils.hashing import hash_value
from octavo.utils.output_directory import FILE_LIST, OutputDirectory, open_output_directory, validate_output_directory
from octavo.utils.output_file import write_json, write_text
from octavo.utils.text_io import read_json
from octavo.version import __version__
from octavo.workflow.common.benchmark_job import TEXT_LOG_BYTES, BenchmarkJob
from octavo.workflow.common.loadgen_result import LoadGenResult, create_accuracy_result, create_performance_result

logger = logging.getLogger(__name__)

SCENARIO_MANIFEST = "result.json"


class ScenarioResult(TypedDict):
    valid: bool  # every run is valid, the compliance test passes, and the accuracy target is met
    problems: list[str]
    compliance: dict[str, str]
    accuracy: LoadGenResult
    performance: LoadGenResult


@dataclass
class ScenarioRun:
    job: BenchmarkJob
    model: SubmittedModel
    plan: SubmissionPlan
    settings: LoadGenSettings

    @property
    def full_logs_directory(self) -> Path:
        return self.plan.full_logs_directory / self.settings.scenario

    @property
    def results_directory(self) -> Path:
        return self.plan.results_directory / self.settings.scenario

    def get_identity(self) -> dict[str, object]:
        compiled = self.model.info["compiled"]
        return {**self.job.get_identity(self.settings, is_timed=True), "compile setting": compiled}

    def read_finished_result(self) -> ScenarioResult | None:
        """Return the result of an earlier command that finished this scenario, which must be for the same job."""
        if not (self.full_logs_directory / FILE_LIST).exists():
            return None
        manifest = read_json(self.full_logs_directory / SCENARIO_MANIFEST)
        if manifest["job"] == self._compute_job_hash():
            return manifest["result"]
        raise InputError(
            f"{self.results_directory} is from a run with another model, data, settings or Octavo version; "
            "choose another --out or --system, or pass --overwrite to replace it"
        )

    def open_full_logs(self, stack: ExitStack, *, overwrite: bool) -> OutputDirectory:
        """Lock the directory of the full logs until `stack` closes, and validate the scenario's results directory."""
        output = stack.enter_context(
            open_output_directory(
                self.full_logs_directory, job=self.get_identity(), overwrite=overwrite, manifest=SCENARIO_MANIFEST
            )
        )
        if output.progress:
            return output
        if (self.results_directory / MEASUREMENTS).exists() and not (self.results_directory / FILE_LIST).exists():
            raise InputError(f"{self.results_directory} holds results that this release did not write; move them")
        validate_output_directory(self.results_directory, overwrite=overwrite)
        return output

    def estimate_log_bytes(self) -> int:
        """Return an upper bound for the size of the full logs and the results directory."""
        test_name = self.job.benchmark.compliance_test
        logged_count = compliance.AUDIT_OVERRIDES[test_name]["accuracy_log_sampling_target"] if test_name else 0
        compliance_bytes = self.job.estimate_log_bytes(slice(logged_count))
        return self.job.estimate_log_bytes() + compliance_bytes + 4 * TEXT_LOG_BYTES

    def run_stages(self, output: OutputDirectory) -> ScenarioResult:
        """Run the unfinished stages, check their logs, and add the scenario to the submission tree."""
        job = self.job
        directory = output.staging_directory
        overrides = output.run_stage(
            "performance", lambda: job.run_performance(self.settings, directory / PERFORMANCE_DIRECTORY)
        )
        settings = self.settings.with_values(**overrides)
        output.run_stage("accuracy", lambda: job.run_accuracy(settings, directory / ACCURACY_DIRECTORY))
        test_name = job.benchmark.compliance_test
        if test_name:
            audit_settings = replace(settings, audit_overrides=compliance.AUDIT_OVERRIDES[test_name])
            output.run_stage(test_name, lambda: job.run_performance(audit_settings, directory / test_name))

        result = self._check_logs(directory, settings)
        run_details = {"data": job.task.data, "template": job.task.template, "batching": asdict(job.batching)}
        title = f"{self.plan.submission_name}, {settings.scenario}"
        write_scenario_documentation(directory, title, self.model, run_details)
        write_json(directory / SCENARIO_MANIFEST, {"job": self._compute_job_hash(), "result": result})
        output.run_stage("copy to the submission tree", lambda: self.copy_to_tree(directory))
        return result

    def copy_to_tree(self, full_logs_directory: Path) -> None:
        with open_output_directory(
            self.results_directory, job=self.get_identity(), overwrite=True, manifest=MEASUREMENTS
        ) as output:
            copy_scenario_results(full_logs_directory, output.staging_directory, self.job.benchmark.compliance_test)

    def _compute_job_hash(self) -> str:
        return hash_value([self.get_identity(), __version__])

    def _check_logs(self, directory: Path, settings: LoadGenSettings) -> ScenarioResult:
        scores = self.job.score_accuracy_run(directory / ACCURACY_DIRECTORY)
        accuracy = create_accuracy_result(self.job, settings, [read_detail_log(directory / ACCURACY_DIRECTORY)], scores)
        performance = create_performance_result(self.job, settings, read_detail_log(directory / PERFORMANCE_DIRECTORY))
        problems = [f"performance run: {problem}" for problem in performance["problems"]]
        problems += [f"accuracy run: {problem}" for problem in accuracy["problems"]]
        problems += self._check_accuracy_target(scores)

        outcomes = {}
        test_name = self.job.benchmark.compliance_test
        if test_name:
            compliance_problems = self._check_compliance(directory, test_name)
            outcomes[test_name] = "fail" if compliance_problems else "pass"
            problems += [f"{test_name}: {problem}" for problem in compliance_problems]
        return ScenarioResult(
            valid=not problems, problems=problems, compliance=outcomes, accuracy=accuracy, performance=performance
        )

    def _check_accuracy_target(self, scores: Scores) -> list[str]:
        benchmark = self.job.benchmark
        target = self.plan.accuracy_target
        sample_count = self.job.task.sample_count
        if sample_count != benchmark.sample_count:
            return [
                f"the {target} % accuracy target was not checked: it needs the benchmark's "
                f"{benchmark.sample_count:,} samples, and the data has {sample_count:,}"
            ]
        missed_bounds = list_missed_bounds(benchmark, scores.metrics, target)
        return [f"the {target} % accuracy target is missed: {bound}" for bound in missed_bounds]

    def _check_compliance(self, directory: Path, test_name: str) -> list[str]:
        """Write the compliance test's verification files, and return its problems."""
        test_directory = directory / test_name
        problems = list(dict.fromkeys(read_detail_log(test_directory).errors))
        for report in self._verify_compliance_run(directory, test_name):
            for name, text in report.files.items():
                write_text(test_directory / name, text)
            if not report.passed:
                problems.append(f"verification failed; see {' and '.join(report.files)}")
        return problems

    def _verify_compliance_run(self, directory: Path, test_name: str) -> Sequence[compliance.ComplianceReport]:
        job = self.job
        entries = read_accuracy_log(directory / test_name / ACCURACY_LOG)
        if test_name == "TEST06":
            report = compliance.verify_test06(
                entries,
                dtype=job.benchmark.response_dtype,
                stop_ids=job.model.checkpoint.stop_ids,
                scenario=self.settings.scenario,
            )
            return [report]
        responses = job.read_responses(directory / ACCURACY_DIRECTORY)
        performance_log = read_detail_log(directory / PERFORMANCE_DIRECTORY)
        return [
            compliance.verify_test01_accuracy(entries, responses, job.score_responses, self.plan.accuracy_target),
            compliance.verify_test01_performance(performance_log, read_detail_log(directory / test_name)),
        ]


def run_scenarios(runs: Sequence[ScenarioRun], *, overwrite: bool) -> dict[str, ScenarioResult]:
    """Run each scenario that is not finished yet, and return the results by scenario.

    All directories are validated before the first run. The full logs are committed together, after the last run,
    so that repeating an interrupted command resumes it even with `overwrite`.
    """
    results = {}
    with ExitStack() as stack:
        unfinished_runs = []
        for run in runs:
            result = None if overwrite else run.read_finished_result()
            if result is None:
                unfinished_runs.append((run, run.open_full_logs(stack, overwrite=overwrite)))
                continue
            logger.info("%s is already finished; pass --overwrite to run it again", run.settings.scenario)
            results[run.settings.scenario] = result
            if not (run.results_directory / MEASUREMENTS).exists():
                run.copy_to_tree(run.full_logs_directory)

        required_bytes = 0
        for run, output in unfinished_runs:
            output.require_free_space(required_bytes + run.estimate_log_bytes())
            if not output.progress:
                required_bytes += run.estimate_log_bytes()
        for run, output in unfinished_runs:
            logger.info("running the %s scenario", run.settings.scenario)
            results[run.settings.scenario] = run.run_stages(output)
    return {run.settings.scenario: results[run.settings.scenario] for run in runs}
