"""The `submission` command: a benchmark's performance, accuracy and compliance runs, in MLPerf's layout."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from octavo import defaults
from octavo.data import DataSource
from octavo.errors import InputError, require_choice
from octavo.generators.generator import BatchingConfig
from octavo.mlperf.benchmarks import ACCURACY_TARGETS, ROUND, SYSTEM_TYPES, parse_scenario
from octavo.mlperf.loadgen.user_conf import read_user_conf
from octavo.mlperf.submission.documentation import SubmittedModel, update_submitter_documentation
from octavo.mlperf.submission.plan import SubmissionPlan, plan_submission, validate_directory_name
from octavo.mlperf.submission.system_description import read_system_description, update_system_description
from octavo.runtime.loader import load
from octavo.utils.text_io import PathLike
from octavo.workflow.common.benchmark_job import create_benchmark_job, validate_job_options
from octavo.workflow.common.calibration_data import select_task
from octavo.workflow.common.scenario_run import ScenarioResult, ScenarioRun, run_scenarios

logger = logging.getLogger(__name__)


class SubmissionResult(ScenarioResult):
    """`valid`, `problems` and `compliance` cover all scenarios; `accuracy`, `performance` and `folder` the first."""

    folder: str
    scenarios: dict[str, ScenarioResult]
    round: str
    benchmark: str
    division: str
    open_division_because: list[str]
    system_type: str
    accuracy_target: str
    official: bool
    missing_scenarios: list[str]
    system_description: str
    fields_to_complete: list[str]
    full_logs: str


def submission(
    model: Any,
    out: PathLike,
    *,
    scenario: str | None = None,
    system_type: str | None = None,
    accuracy_target: str | float | None = None,
    submitter: str = defaults.SUBMITTER,
    system: str = defaults.SYSTEM,
    data: DataSource | None = None,
    samples: int | None = None,
    benchmark: str | None = None,
    columns: Mapping[str, str] | None = None,
    user_conf: PathLike | None = None,
    duration: float | None = None,
    target_qps: float | None = None,
    max_new_tokens: int | None = None,
    cache: str = defaults.CACHE,
    cache_tokens: int | None = None,
    sequences: int | None = None,
    step_tokens: int | None = None,
    device: str | torch.device | None = None,
    dtype: str | None = None,
    qlevel: int | None = None,
    kv_format: str | None = None,
    compile: bool | None = None,
    tokenizer: Any = None,
    revision: str | None = None,
    overwrite: bool = False,
) -> SubmissionResult:
    """Run `scenario`, or all required scenarios, and add the results to the submission tree in `out`.

    `target_qps` applies to the first scenario only. Repeating an interrupted call resumes it. Nothing is uploaded.
    """
    validate_directory_name("submitter", submitter)
    validate_directory_name("system", system)
    validate_job_options(samples=samples, max_new_tokens=max_new_tokens, duration=duration, target_qps=target_qps)
    if scenario is not None:
        scenario = parse_scenario(scenario)
    if system_type is not None:
        system_type = str(system_type).lower()
        require_choice("system_type", system_type, SYSTEM_TYPES)
    if accuracy_target is not None:
        accuracy_target = str(accuracy_target).removesuffix(".0")
        require_choice("accuracy_target", accuracy_target, ACCURACY_TARGETS)
    batching = BatchingConfig(cache=cache, cache_tokens=cache_tokens, sequences=sequences, step_tokens=step_tokens)
    user_conf_entries = None if user_conf is None else read_user_conf(Path(user_conf))

    loaded_model = load(
        model,
        device=device,
        dtype=dtype,
        qlevel=qlevel,
        kv_format=kv_format,
        tokenizer=tokenizer,
        compile=compile,
        revision=revision,
    )
    task_class = select_task(loaded_model, benchmark)
    if not task_class.benchmark.is_mlperf:
        raise InputError(f"{task_class.benchmark.name} is not an MLPerf benchmark; use `loadgen` or `run`")
    if system_type == "edge" and task_class.benchmark.edge_variant:
        task_class = select_task(loaded_model, task_class.benchmark.edge_variant)
    plan = plan_submission(
        task_class.benchmark,
        loaded_model.artifact,
        output_directory=Path(out),
        submitter=submitter,
        system=system,
        system_type=system_type,
        accuracy_target=accuracy_target,
        scenario=scenario,
    )
    read_system_description(plan.system_description_path)
    job = create_benchmark_job(
        loaded_model,
        task_class,
        data=data,
        columns=columns,
        row_limit=samples,
        max_new_tokens=max_new_tokens,
        batching=batching,
    )
    unavailable_metrics = job.list_unavailable_metrics()
    if unavailable_metrics:
        raise InputError(f"a submission needs every gated metric; {'; '.join(unavailable_metrics)}")
    scenario_settings = [
        job.create_settings(
            name,
            user_conf=user_conf_entries,
            duration=duration,
            target_qps=target_qps if name == plan.scenarios[0] else None,
        )
        for name in plan.scenarios
    ]
    if job.task.sample_count != job.benchmark.sample_count:
        logger.warning(
            "the submission cannot be valid: the accuracy target needs %d samples, and the data has %d",
            job.benchmark.sample_count,
            job.task.sample_count,
        )
    for reason in plan.open_division_reasons:
        logger.warning("the results are filed under the open division: %s", reason)

    submitted_model = SubmittedModel(
        info=loaded_model.describe(),
        artifact=loaded_model.artifact,
        dtype=str(loaded_model.dtype).removeprefix("torch."),
        fingerprint=loaded_model.fingerprint,
    )
    runs = [ScenarioRun(job, submitted_model, plan, settings) for settings in scenario_settings]
    results = run_scenarios(runs, overwrite=overwrite)
    update_submitter_documentation(plan, submitted_model)
    fields_to_complete = update_system_description(plan, loaded_model.device)
    return _combine_results(plan, results, fields_to_complete)


def _combine_results(
    plan: SubmissionPlan, results: dict[str, ScenarioResult], fields_to_complete: list[str]
) -> SubmissionResult:
    problems = []
    compliance: dict[str, str] = {}
    for scenario, result in results.items():
        problems += [f"{scenario}: {problem}" for problem in result["problems"]]
        for test_name, outcome in result["compliance"].items():
            if compliance.get(test_name) != "fail":
                compliance[test_name] = outcome
    are_runs_official = all(
        result["accuracy"]["official"] and result["performance"]["official"] for result in results.values()
    )
    missing_scenarios = plan.list_missing_scenarios()
    first_scenario = plan.scenarios[0]
    return SubmissionResult(
        valid=not problems,
        problems=problems,
        compliance=compliance,
        accuracy=results[first_scenario]["accuracy"],
        performance=results[first_scenario]["performance"],
        folder=str(plan.results_directory / first_scenario),
        scenarios=results,
        round=ROUND,
        benchmark=plan.submission_name,
        division=plan.division,
        open_division_because=plan.open_division_reasons,
        system_type=plan.system_type,
        accuracy_target=plan.accuracy_target,
        official=are_runs_official and not problems and not missing_scenarios,
        missing_scenarios=missing_scenarios,
        system_description=str(plan.system_description_path),
        fields_to_complete=fields_to_complete,
        full_logs=str(plan.full_logs_directory),
    )
