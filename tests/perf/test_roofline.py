"""The roofline bounds, against operations and bytes that are counted while transformers runs the same model."""

import math
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from octavo.generators.generator import BatchingConfig
from octavo.perf.profiler import ATTENTION, GEMM
from octavo.perf.random_model import create_quantized_model, create_transformers_model
from octavo.perf.roofline import HardwareRates, compute_roofline_ms

CPU = torch.device("cpu")
# At 1,000 per second, a bound in milliseconds equals the count of operations or bytes.
COUNT_OPERATIONS = HardwareRates(ops_per_second_8bit=1000, ops_per_second_16bit=1000, bytes_per_second=math.inf)
COUNT_BYTES = HardwareRates(ops_per_second_8bit=math.inf, ops_per_second_16bit=math.inf, bytes_per_second=1000)


def compute_bounds(workload, rates):
    samples = workload.create_samples(1)
    model = create_quantized_model(workload.config, workload.recipe, samples, CPU)
    return compute_roofline_ms(workload, model, samples, rates)


def generate_with_transformers(model, workload):
    prompt = torch.tensor([workload.create_samples(1)[0].tokens])
    token_count = workload.decoding.max_new_tokens
    model.generate(prompt, min_new_tokens=token_count, max_new_tokens=token_count, pad_token_id=0)


def test_encoder_bounds_match_flop_counter(tiny_workloads):
    workload = tiny_workloads["bert"]
    model = create_transformers_model(workload.config | {"attn_implementation": "eager"}, CPU, torch.float32)
    with FlopCounterMode(display=False) as counter:
        model.bert(torch.tensor([workload.create_samples(1)[0].tokens]))
    flops = counter.get_flop_counts()["Global"]

    bounds = compute_bounds(workload, COUNT_OPERATIONS)

    assert bounds[GEMM] == pytest.approx(flops[torch.ops.aten.addmm])
    assert bounds[ATTENTION] == pytest.approx(flops[torch.ops.aten.bmm])


def test_decoder_gemm_bound_matches_flop_counter(tiny_workloads):
    workload = tiny_workloads["llama"]
    model = create_transformers_model(workload.config, CPU, torch.float32)
    with FlopCounterMode(display=False) as counter:
        generate_with_transformers(model, workload)

    # The bound omits the head's row for the first token.
    expected = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert 0.99 * expected < compute_bounds(workload, COUNT_OPERATIONS)[GEMM] <= expected


def test_single_stream_bounds_match_elements_read_in_decode(tiny_workloads):
    workload = replace(tiny_workloads["llama"], batching=BatchingConfig(sequences=1))
    model = create_transformers_model(workload.config, CPU, torch.float32)
    weight_counts = []
    cache_counts = []

    def record_decode_step(module, args, kwargs, output):
        if kwargs["input_ids"].shape[1] == 1:
            linears = [layer for layer in module.modules() if isinstance(layer, torch.nn.Linear)]
            weight_counts.append(sum(layer.weight.numel() for layer in linears))
            cache_counts.extend(layer.keys.numel() + layer.values.numel() for layer in output.past_key_values.layers)

    model.register_forward_hook(record_decode_step, with_kwargs=True)
    generate_with_transformers(model, workload)

    bounds = compute_bounds(workload, COUNT_BYTES)  # the recipe stores one byte per element

    assert bounds[GEMM] == pytest.approx(sum(weight_counts))
    assert bounds[ATTENTION] == pytest.approx(sum(cache_counts), rel=0.02)
