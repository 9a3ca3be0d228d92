"""What a submission runs, and the directories in which it is filed."""

import re
from dataclasses import dataclass
from pathlib import Path

from octavo.errors import InputError, require_choice
from octavo.mlperf.benchmarks import ALTERNATIVE_SCENARIOS, REQUIRED_SCENARIOS, ROUND, Benchmark, parse_scenario
from octavo.mlperf.rules import list_model_deviations, list_scenario_deviations
from octavo.quant.artifact.artifact import Artifact

FULL_LOGS_DIRECTORY = "full_logs"
MAX_NAME_LENGTH = 200


@dataclass(frozen=True, kw_only=True)
class SubmissionPlan:
    """One benchmark on one system. The submission tree is `output_directory / division`."""

    output_directory: Path
    submitter: str
    system: str
    benchmark: Benchmark
    system_type: str
    accuracy_target: str
    scenarios: tuple[str, ...]
    open_division_reasons: list[str]

    @property
    def division(self) -> str:
        return "open" if self.open_division_reasons else "closed"

    @property
    def submission_name(self) -> str:
        return self.benchmark.submission_names[self.accuracy_target]

    @property
    def submitter_directory(self) -> Path:
        return self.output_directory / self.division / self.submitter

    @property
    def system_description_path(self) -> Path:
        return self.submitter_directory / "systems" / f"{self.system}.json"

    @property
    def results_directory(self) -> Path:
        """Has a subdirectory for each scenario."""
        return self.submitter_directory / "results" / self.system / self.submission_name

    @property
    def full_logs_directory(self) -> Path:
        """Has a subdirectory for each scenario, with the logs that the submission tree holds only in part."""
        relative_path = Path(self.division, self.submitter, self.system, self.submission_name)
        return self.output_directory / FULL_LOGS_DIRECTORY / relative_path

    def list_missing_scenarios(self) -> list[str]:
        """List the scenarios that the division requires and the tree does not have yet."""
        if self.division == "open":
            return []
        missing_scenarios = []
        for scenario in REQUIRED_SCENARIOS[self.system_type]:
            accepted_scenarios = (scenario, ALTERNATIVE_SCENARIOS.get(scenario, scenario))
            if not any((self.results_directory / name).is_dir() for name in accepted_scenarios):
                missing_scenarios.append(scenario)
        return missing_scenarios


def validate_directory_name(option: str, name: str) -> None:
    if not re.fullmatch(r"\w[\w.-]*", name) or len(name.encode()) > MAX_NAME_LENGTH:
        raise InputError(
            f"{option} becomes a directory name, so it must be at most {MAX_NAME_LENGTH} letters, digits, "
            f"'.', '_' and '-'; got {name!r}"
        )


def plan_submission(
    benchmark: Benchmark,
    artifact: Artifact | None,
    *,
    output_directory: Path,
    submitter: str,
    system: str,
    system_type: str | None,
    accuracy_target: str | None,
    scenario: str | None,
) -> SubmissionPlan:
    """Resolve the options that are None from the round's table, and reject a combination that it cannot accept."""
    if benchmark.system_type is None:
        raise InputError(
            f"MLPerf {ROUND} has no {benchmark.name} benchmark; its last round was {benchmark.last_round}. "
            "`octavo loadgen` and `octavo score` still run and score it"
        )
    if system_type not in (None, benchmark.system_type):
        raise InputError(
            f"MLPerf {ROUND} has {benchmark.name} only for the system type {benchmark.system_type}, not {system_type}"
        )
    if accuracy_target is None:
        accuracy_target = min(benchmark.submission_names, key=float)
    require_choice(
        f"the accuracy target of {benchmark.name} in MLPerf {ROUND}", accuracy_target, benchmark.submission_names
    )

    scenarios = REQUIRED_SCENARIOS[benchmark.system_type] if scenario is None else (parse_scenario(scenario),)
    open_division_reasons = list_model_deviations(benchmark, artifact)
    for name in scenarios:
        # In the closed division, the checker would reject the benchmark's other scenarios as well.
        open_division_reasons += list_scenario_deviations(benchmark, name)
    return SubmissionPlan(
        output_directory=output_directory,
        submitter=submitter,
        system=system,
        benchmark=benchmark,
        system_type=benchmark.system_type,
        accuracy_target=accuracy_target,
        scenarios=scenarios,
        open_division_reasons=open_division_reasons,
    )
