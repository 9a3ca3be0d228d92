"""Counts the articles whose generated tokens differ from transformers', or between batching configurations.

Usage: python -m scripts.compare_generation MODEL DATA [--articles N] [--beams N] [--new-tokens N] [--transformers]
"""

import argparse
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from transformers import AutoModelForCausalLM

import octavo
from octavo.generators.generator import BatchingConfig
from octavo.generators.search import Decoding
from octavo.mlperf.tasks import TASKS
from octavo.ops.step import Sample
from tests.support.oracles import generate_reference_tokens

MIN_NEW_TOKENS = 30
CHUNK_TOKENS = 100

Completions = list[list[int]]


def generate_completions(
    model: octavo.Model, samples: Sequence[Sample], decoding: Decoding, batching: BatchingConfig, shuffle: bool = False
) -> Completions:
    order = list(range(len(samples)))
    if shuffle:
        random.Random(0).shuffle(order)
    completions: Completions = [[] for _ in samples]
    generator = model.create_engine(samples, decoding, batching)
    for output in generator.stream([samples[index] for index in order]):
        completions[order[output.key]] += output.values.tolist()
    if batching.cache_tokens:
        print(f"{generator.scheduler.num_preemptions} preemptions")
    return completions


def generate_with_transformers(name: str, samples: Sequence[Sample], decoding: Decoding) -> Completions:
    reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return [
        generate_reference_tokens(
            reference,
            sample.tokens,
            decoding.beams,
            max_new_tokens=decoding.max_new_tokens,
            min_new_tokens=decoding.min_new_tokens,
            early_stopping=decoding.early_stopping,
        )
        for sample in samples
    ]


def iter_batching_variants(
    model: octavo.Model, samples: Sequence[Sample], decoding: Decoding, batching: BatchingConfig
) -> Iterator[tuple[str, Completions]]:
    max_kv_len = max(len(sample.tokens) for sample in samples) + decoding.max_new_tokens * decoding.beams
    variants = {
        "preallocated": replace(batching, cache="preallocated"),
        "alone": replace(batching, sequences=1),
        "chunked": replace(batching, step_tokens=CHUNK_TOKENS),
        "preempted": replace(batching, cache_tokens=2 * max_kv_len),
    }
    for name, variant in variants.items():
        yield name, generate_completions(model, samples, decoding, variant)
    yield "shuffled", generate_completions(model, samples, decoding, batching, shuffle=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--articles", type=int, default=20)
    parser.add_argument("--beams", type=int, default=1)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--transformers", action="store_true", help="compare a float model with transformers")
    options = parser.parse_args()

    model = octavo.load(options.model)
    samples = TASKS["llama3.1-8b"].load(options.data, model.checkpoint.tokenizer, row_limit=options.articles).samples
    decoding = Decoding(
        max_new_tokens=options.new_tokens,
        min_new_tokens=MIN_NEW_TOKENS,
        stop_ids=model.checkpoint.stop_ids,
        beams=options.beams,
        early_stopping=options.beams > 1,
    )
    batching = BatchingConfig(sequences=len(samples))
    expected = generate_completions(model, samples, decoding, batching)
    if options.transformers:
        variants = iter([("transformers", generate_with_transformers(options.model, samples, decoding))])
    else:
        variants = iter_batching_variants(model, samples, decoding, batching)
    for name, completions in variants:
        num_different = sum(tokens != expected_tokens for tokens, expected_tokens in zip(completions, expected))
        print(f"{name}: {num_different} of {len(samples)} differ", flush=True)


if __name__ == "__main__":
    main()
