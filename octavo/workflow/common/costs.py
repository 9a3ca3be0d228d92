"""A model's size and throughput, for comparison with the float model's."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TypedDict, TypeVar

import numpy as np

from octavo.runtime.model import Model
from octavo.workflow.common.benchmark_job import BenchmarkJob

Value = TypeVar("Value")


class Throughput(TypedDict):
    samples_per_second: float
    tokens_per_second: float | None  # output tokens; None for an encoder


def count_model_bytes(model: Model) -> int:
    """Return the size of the weights in their stored dtypes, with any qparams. A tied head is counted once."""
    if model.is_quantized:
        return model.require_artifact().nbytes
    return sum(model.checkpoint.weights[name].nbytes for name in model.checkpoint.parameter_shapes)


def time_engine_call(job: BenchmarkJob, function: Callable[[], Value]) -> tuple[Value, float]:
    """Return the result of `function` and its duration in seconds, without building or warming up the engine."""
    job.engine.warm_up()
    start_time = perf_counter()
    value = function()
    return value, perf_counter() - start_time


def compute_throughput(job: BenchmarkJob, responses: Sequence[bytes], seconds: float) -> Throughput:
    token_count = sum(map(len, responses)) / np.dtype(job.benchmark.response_dtype).itemsize
    return Throughput(
        samples_per_second=len(responses) / seconds,
        tokens_per_second=token_count / seconds if job.decoding else None,
    )


def compute_speedup(throughput: Throughput, float_throughput: Throughput) -> float:
    """Compare decoders by tokens per second, because their outputs differ in length."""
    if throughput["tokens_per_second"] and float_throughput["tokens_per_second"]:
        return throughput["tokens_per_second"] / float_throughput["tokens_per_second"]
    return throughput["samples_per_second"] / float_throughput["samples_per_second"]
