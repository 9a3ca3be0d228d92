"""Lower bounds on a workload's time per sample, from its operation and byte counts and an H100's sustained rates."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from octavo.ops.step import Sample
from octavo.perf.profiler import ATTENTION, GEMM
from octavo.perf.workloads import Workload
from octavo.quant.graph.tracing import trace
from octavo.runtime.model import Model

OPS_PER_MULTIPLY_ADD = 2
MILLISECONDS_PER_SECOND = 1000


class HardwareRates(NamedTuple):
    ops_per_second_8bit: float
    ops_per_second_16bit: float
    bytes_per_second: float


H100_RATES = HardwareRates(ops_per_second_8bit=1300e12, ops_per_second_16bit=735e12, bytes_per_second=2.9e12)


class _LinearCost(NamedTuple):
    compute_seconds: float = 0  # per token
    memory_seconds: float = 0  # per read of the weights


def compute_roofline_ms(
    workload: Workload, model: Model, samples: Sequence[Sample], rates: HardwareRates = H100_RATES
) -> dict[str, float]:
    """Return the minimum milliseconds per sample of the GEMMs and of attention.

    Prefill is bound by compute. In decode, attention is bound by reading the KV cache, and the GEMMs by the slower
    of computing and reading their weights once per batch.
    """
    traced = trace(model.checkpoint.model)
    layers = _sum_linear_costs(model, traced.linears.keys() - {model.checkpoint.model.head_name}, rates)
    mean_length = statistics.fmean(len(sample.tokens) for sample in samples)
    gemm_seconds = mean_length * layers.compute_seconds

    query_key_pairs = statistics.fmean(len(sample.tokens) ** 2 for sample in samples)
    if model.is_causal:
        query_key_pairs /= 2
    query_width = sum(attention.query_width for attention in traced.attentions.values())
    ops_per_matmul = OPS_PER_MULTIPLY_ADD * query_key_pairs * query_width
    # Q @ K.T is 8-bit, and P @ V is 16-bit.
    attention_seconds = ops_per_matmul / rates.ops_per_second_8bit + ops_per_matmul / rates.ops_per_second_16bit

    if workload.decoding is not None:
        num_steps = workload.decoding.max_new_tokens - 1
        num_beams = workload.decoding.beams
        all_linears = _sum_linear_costs(model, set(traced.linears), rates)
        step_seconds = num_beams * all_linears.compute_seconds
        if workload.batching.sequences is not None:
            step_seconds = max(step_seconds, all_linears.memory_seconds / workload.batching.sequences)
        gemm_seconds += num_steps * step_seconds
        mean_kv_len = mean_length + num_beams * num_steps / 2  # beams share the prompt
        attention_seconds += num_steps * mean_kv_len * model.cache_shape.bytes_per_token / rates.bytes_per_second
    return {GEMM: MILLISECONDS_PER_SECOND * gemm_seconds, ATTENTION: MILLISECONDS_PER_SECOND * attention_seconds}


def _sum_linear_costs(model: Model, names: set[str], rates: HardwareRates) -> _LinearCost:
    schemes = model.require_artifact().qparams.linears
    compute_seconds = 0.0
    weight_bytes = 0.0
    for name in names:
        num_weights = model.checkpoint.model.get_parameter(f"{name}.weight").numel()
        scheme = schemes.get(name)
        has_8bit_inputs = scheme is not None and not scheme.weight_only
        ops_per_second = rates.ops_per_second_8bit if has_8bit_inputs else rates.ops_per_second_16bit
        compute_seconds += OPS_PER_MULTIPLY_ADD * num_weights / ops_per_second
        weight_bytes += num_weights * (
            model.dtype.itemsize if scheme is None else scheme.number_format.bytes_per_element
        )
    return _LinearCost(compute_seconds, weight_bytes / rates.bytes_per_second)
