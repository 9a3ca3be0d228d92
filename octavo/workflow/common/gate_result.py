"""The result of the `gate` command, and its JUnit XML form."""

import re
from collections.abc import Mapping
from typing import TypedDict
from xml.etree import ElementTree

from octavo.mlperf.metrics.scores import Scores
from octavo.mlperf.tasks import Task
from octavo.runtime.model import ModelInfo
from octavo.workflow.common.baseline import Baseline
from octavo.workflow.common.examples import decode_prompt
from octavo.workflow.common.regression import MetricResult

MAX_NAMED_SAMPLES = 10
XML_DECLARATION = '<?xml version="1.0" encoding="utf-8"?>\n'
_INVALID_XML_CHARACTERS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class ChangedSample(TypedDict):
    index: int  # of the row, from 0
    id: str | None  # if the data has an id column
    prompt: str
    output: str
    output_changed: bool
    metrics: dict[str, float]
    baseline: dict[str, float]


class GateResult(ModelInfo):
    passed: bool
    metrics: dict[str, MetricResult]
    regressions: list[str]  # a message for each metric that failed
    changed_samples: list[ChangedSample]
    updated: bool  # the baseline was written, so each metric is compared with itself
    benchmark: str
    samples: int
    data: str
    template: str
    warnings: list[str]


def describe_regression(metric: str, result: MetricResult) -> str:
    indices = result["worse_samples"]
    named_samples = ", ".join(map(str, indices[:MAX_NAMED_SAMPLES]))
    if len(indices) > MAX_NAMED_SAMPLES:
        named_samples += f" and {len(indices) - MAX_NAMED_SAMPLES:,} more"
    change = "" if result["change"] is None else f"{result['change']:+.1%}; "
    return (
        f"{metric} regressed from {result['baseline']:.4g} to {result['value']:.4g} "
        f"({change}tolerance {result['tolerance']:.1%}); worst samples: {named_samples}"
    )


def list_changed_samples(
    task: Task, scores: Scores, measurement: Baseline, baseline: Baseline, metrics: Mapping[str, MetricResult]
) -> list[ChangedSample]:
    """List the rows that are worse in a metric that failed, the worst first, and then those whose output changed."""
    indices = [index for result in metrics.values() if not result["passed"] for index in result["worse_samples"]]
    has_changed = [new.output != old.output for new, old in zip(measurement.samples, baseline.samples, strict=True)]
    indices += [index for index, is_changed in enumerate(has_changed) if is_changed]
    return [
        ChangedSample(
            index=index,
            id=task.rows[index].get("id"),
            prompt=decode_prompt(task, index),
            output=scores.predictions[index],
            output_changed=has_changed[index],
            metrics=measurement.samples[index].metrics,
            baseline=baseline.samples[index].metrics,
        )
        for index in dict.fromkeys(indices)
    ]


def format_junit(result: GateResult, suite_name: str) -> str:
    """Return a report with one test case per metric."""
    counts = {"tests": str(len(result["metrics"])), "failures": str(len(result["regressions"])), "errors": "0"}
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", counts, name=suite_name)
    samples = {sample["index"]: sample for sample in result["changed_samples"]}
    for metric, metric_result in result["metrics"].items():
        case = ElementTree.SubElement(suite, "testcase", classname=f"octavo.gate.{suite_name}", name=metric, time="0")
        if not metric_result["passed"]:
            failure = ElementTree.SubElement(case, "failure", message=describe_regression(metric, metric_result))
            indices = metric_result["worse_samples"][:MAX_NAMED_SAMPLES]
            failure.text = "\n\n".join(_describe_sample(samples[index], metric) for index in indices)
        summary = ElementTree.SubElement(case, "system-out")
        summary.text = f"{metric}: {metric_result['value']:.4g}, baseline {metric_result['baseline']:.4g}"
    ElementTree.indent(root)
    text = XML_DECLARATION + ElementTree.tostring(root, encoding="unicode")
    return _INVALID_XML_CHARACTERS.sub("\ufffd", text) + "\n"


def _describe_sample(sample: ChangedSample, metric: str) -> str:
    return (
        f"sample {sample['index']}: {metric} {sample['baseline'][metric]:.4g} -> {sample['metrics'][metric]:.4g}\n"
        f"prompt: {sample['prompt']}\noutput: {sample['output']}"
    )
