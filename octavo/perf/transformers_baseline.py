"""The transformers baseline, in the fastest configuration known for each workload."""

import math
from typing import Any

import torch

from octavo.generators.search import Decoding
from octavo.perf.random_model import create_transformers_model
from octavo.perf.timing import measure_median_seconds
from octavo.perf.workloads import DECODE_TOKENS_PER_SECOND, TOKENS_PER_SECOND, BaselineConfig, Workload

ENCODER_BATCH_COUNT = 32
SINGLE_STREAM_SAMPLE_COUNT = 300
CPU_SAMPLE_COUNT = 32
PADDING_MULTIPLE = 8  # tensor cores need aligned sequence lengths


@torch.no_grad()
def measure_transformers(
    workload: Workload, baseline: BaselineConfig, device: torch.device, dtype: torch.dtype, repeats: int
) -> float:
    """Return transformers' throughput, in `workload.unit`."""
    model = create_transformers_model(workload.config, device, dtype)
    if workload.decoding is not None:
        return _measure_decoder(model, workload, workload.decoding, baseline, repeats)
    if not baseline.compile:
        return _measure_unpadded_encoder(model, workload, repeats)
    if baseline.batch_size == 1:
        return _measure_single_stream_encoder(model, workload)
    return _measure_batched_encoder(model, workload, baseline.batch_size)


def _measure_batched_encoder(model: Any, workload: Workload, batch_size: int) -> float:
    """Compiled, on padded batches of samples sorted by length."""
    samples = workload.create_samples(ENCODER_BATCH_COUNT * batch_size)
    sorted_lengths = torch.tensor(sorted(len(sample.tokens) for sample in samples))
    batches = []
    for lengths in sorted_lengths.split(batch_size):
        padded_length = PADDING_MULTIPLE * math.ceil(int(lengths.max()) / PADDING_MULTIPLE)
        attention_mask = (torch.arange(padded_length) < lengths[:, None]).long().to(model.device)
        input_ids = torch.randint_like(attention_mask, model.config.vocab_size) * attention_mask
        batches.append({"input_ids": input_ids, "attention_mask": attention_mask})
    compiled_model = torch.compile(model, dynamic=True)

    def run_batches() -> None:
        for batch in batches:
            logits = compiled_model(**batch).start_logits
        logits.cpu()

    run_batches()
    return len(samples) / measure_median_seconds(run_batches)


def _measure_single_stream_encoder(model: Any, workload: Workload) -> float:
    """Compiled to a CUDA graph, on one sample of the mean length at a time."""
    input_ids = torch.randint(model.config.vocab_size, (1, workload.lengths.mean))
    compiled_model = torch.compile(model, mode="reduce-overhead")

    def run_samples() -> None:
        for _ in range(SINGLE_STREAM_SAMPLE_COUNT):
            compiled_model(input_ids=input_ids.to(model.device)).start_logits.cpu()

    run_samples()
    return SINGLE_STREAM_SAMPLE_COUNT / measure_median_seconds(run_samples)


def _measure_unpadded_encoder(model: Any, workload: Workload, repeats: int) -> float:
    """Eager, on one sample at a time, which is enough to saturate a CPU."""
    inputs = [torch.tensor([sample.tokens]) for sample in workload.create_samples(CPU_SAMPLE_COUNT)]

    def run_samples() -> None:
        for input_ids in inputs:
            model(input_ids)

    run_samples()
    return len(inputs) / measure_median_seconds(run_samples, repeats)


def _measure_decoder(
    model: Any, workload: Workload, decoding: Decoding, baseline: BaselineConfig, repeats: int
) -> float:
    """One batch of prompts of the mean length, as sorting a data set would give. A static cache is compiled."""
    prompt_shape = (baseline.batch_size, workload.lengths.mean)
    prompts = torch.randint(model.config.vocab_size, prompt_shape, device=model.device)

    def generate_tokens(token_count: int = decoding.max_new_tokens) -> None:
        model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            min_new_tokens=token_count,
            max_new_tokens=token_count,
            num_beams=decoding.beams,
            cache_implementation="static" if baseline.compile else None,
            pad_token_id=0,
        ).cpu()

    generate_tokens(decoding.max_new_tokens if baseline.compile else 2)  # compilation depends on the cache's length
    seconds = measure_median_seconds(generate_tokens, repeats)
    if workload.unit == DECODE_TOKENS_PER_SECOND:
        prefill_seconds = measure_median_seconds(lambda: model(prompts, logits_to_keep=1).logits.cpu())
        return (decoding.max_new_tokens - 1) / (seconds - prefill_seconds)
    if workload.unit == TOKENS_PER_SECOND:
        return baseline.batch_size * decoding.max_new_tokens / seconds
    return baseline.batch_size / seconds
