"""The outputs by which tests compare a program with its artifact.

Usage: python -m tests.quant.export.program_outputs DIRECTORY... loads each in a new process, and saves DIRECTORY.pt.
"""

import sys

import torch

import octavo
from tests import tiny
from tests.support.oracles import compute_logits

PROMPTS = tiny.sample_prompts(1, 2, 47, 131, seed=3)


def generate_tokens(model):
    """Return greedy and beam-search tokens for each prompt, or nothing for an encoder."""
    if not model.is_causal:
        return []
    results = [model.generate(PROMPTS, beams=beams, max_new_tokens=5) for beams in (1, 2)]
    return [output["tokens"] for result in results for output in result["outputs"]]


if __name__ == "__main__":
    for directory in sys.argv[1:]:
        program = octavo.load(directory, device="cpu")
        torch.save((compute_logits(program, PROMPTS), generate_tokens(program)), f"{directory}.pt")
