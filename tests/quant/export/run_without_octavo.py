"""Run a 48-token prefill of exported tiny Llama programs with PyTorch alone, as docs/export.md describes.

Usage: python run_without_octavo.py DIRECTORY/prefill.pt2... saves each program's logits as DIRECTORY.logits.
"""

import json
import sys
from pathlib import Path

import torch

NUM_TOKENS = 48
PADDED_CONTEXT = 256


def run_prefill(path):
    manifest = json.loads(path.with_name("export.json").read_text())
    num_layers, num_kv_heads, head_size, dtype_name = manifest["cache"]
    page_size = 64 if manifest["bucket"]["cache"] == "paged" else PADDED_CONTEXT
    pages_per_sequence = PADDED_CONTEXT // page_size
    shape = (2, 1 + manifest["bucket"]["sequences"] * pages_per_sequence, num_kv_heads, page_size, head_size)
    dtype = getattr(torch, dtype_name.removeprefix("torch."))
    kv_caches = [torch.zeros(shape, dtype=dtype) for _ in range(num_layers)]

    positions = torch.arange(NUM_TOKENS, dtype=torch.int32)
    page_table = torch.arange(1, 1 + pages_per_sequence, dtype=torch.int32)[None]
    mask = torch.ones(1, NUM_TOKENS, PADDED_CONTEXT, dtype=torch.bool).tril()
    tokens = positions + 5
    slots = positions + page_size
    logits = torch.export.load(path).module()(tokens, positions, slots, page_table, mask, kv_caches)
    assert kv_caches[-1][:, 1].any()
    assert not kv_caches[-1][:, 2:].any()
    return logits


if __name__ == "__main__":
    sys.modules["octavo"] = None  # makes importing it fail
    for program_path in map(Path, sys.argv[1:]):
        torch.save(run_prefill(program_path), f"{program_path.parent}.logits")
