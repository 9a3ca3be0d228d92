"""Helpers for tests that run LoadGen."""

import dataclasses
import time

import numpy as np

from octavo.generators.engine import Output
from octavo.mlperf.loadgen.logs import DetailLog
from octavo.mlperf.tasks import TASKS
from octavo.workflow.common.benchmark_job import BenchmarkJob

SUMMARY_ROWS = [{"input": f"The bridge reopened {days} days later.", "output": "the bridge"} for days in range(9)]
QUESTION_ROWS = [
    {"context": f"The bridge reopened {days} days later.", "question": "When?", "output": "later"} for days in range(9)
]
SMALL_JOBS = {
    "bert": {"data": QUESTION_ROWS},
    "gptj": {"data": SUMMARY_ROWS, "max_new_tokens": 2},
    "llama": {"data": SUMMARY_ROWS, "max_new_tokens": 3},
}

# With no minimum duration and no reachable latency limit, a run's validity does not depend on the machine's load.
UNTIMED_USER_CONF = """\
*.*.min_duration = 0
*.*.target_qps = 2000
*.Server.target_latency = 1000000
*.Server.ttft_latency = 1000000
*.Server.tpot_latency = 1000000
*.SingleStream.target_latency = 1
"""


class EchoEngine:
    """An engine without a model: it returns each sample's own tokens, one per step."""

    def __init__(self):
        self._remaining_tokens = {}

    @property
    def busy(self):
        return bool(self._remaining_tokens)

    def check(self, sample):
        pass

    def warm_up(self):
        pass

    def submit(self, key, sample):
        self._remaining_tokens[key] = list(sample.tokens)

    def step(self):
        outputs = []
        for key, tokens in list(self._remaining_tokens.items()):
            token = tokens.pop(0)
            outputs.append(Output(key, np.array([token]), not tokens))
            if not tokens:
                del self._remaining_tokens[key]
        return outputs


def create_performance_log(scenario="Offline", *, valid=True, errors=(), **values):
    validity = "VALID" if valid else "INVALID"
    return DetailLog({"effective_scenario": scenario, "result_validity": validity, **values}, list(errors))


def write_untimed_user_conf(directory):
    path = directory / "untimed.conf"
    path.write_text(UNTIMED_USER_CONF)
    return path


def remove_sentence_splitter(monkeypatch):
    """Make NLTK's punkt_tab data unavailable."""

    def raise_lookup_error(*arguments, **options):
        raise LookupError("punkt_tab")

    monkeypatch.setattr("nltk.sent_tokenize", raise_lookup_error)


def replace_sentence_splitter(monkeypatch):
    """Treat each text as one sentence, so that a test does not need NLTK's punkt_tab data."""
    monkeypatch.setattr("nltk.sent_tokenize", lambda text, *arguments, **options: [text])


def patch_benchmark(monkeypatch, name, **changes):
    """Change fields of the benchmark `name`, such as its sample count, for one test."""
    task_class = TASKS[name]
    monkeypatch.setattr(task_class, "benchmark", dataclasses.replace(task_class.benchmark, **changes))


def record_loadgen_runs(monkeypatch, interrupted_calls=()):
    """Return a list that receives the log directory of each LoadGen stage that starts.

    The stages whose one-based positions are in `interrupted_calls` raise KeyboardInterrupt after writing their logs.
    """
    directories = []

    def wrap_method(method):
        def run_and_interrupt(job, settings, directory, *arguments, **options):
            directories.append(directory)
            result = method(job, settings, directory, *arguments, **options)
            if len(directories) in interrupted_calls:
                raise KeyboardInterrupt
            return result

        return run_and_interrupt

    for name in ("run_accuracy", "run_performance"):
        monkeypatch.setattr(BenchmarkJob, name, wrap_method(getattr(BenchmarkJob, name)))
    return directories


def wait_until(predicate, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not predicate():
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s"
        time.sleep(0.05)
