"""Helpers that build the baselines of `gate`."""

from octavo.workflow.common.baseline import Baseline, SampleRecord


def create_baseline(metric, values, **sample_fields):
    samples = [SampleRecord(input="", output="", metrics={metric: value}, **sample_fields) for value in values]
    return Baseline(
        format="octavo-gate-1",
        model={},
        benchmark="bert",
        data="sample",
        template="bert",
        row_limit=None,
        max_new_tokens=None,
        samples=samples,
    )


def replace_values(baseline, metric, values):
    samples = [
        sample.model_copy(update={"metrics": sample.metrics | {metric: float(value)}})
        for sample, value in zip(baseline.samples, values, strict=True)
    ]
    return baseline.model_copy(update={"samples": samples})
