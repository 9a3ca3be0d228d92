"""Qlevels 1 to 3 as programs of ATen operators, with static shapes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from octavo import ops
from octavo.ops.registry import REFERENCE_IMPLEMENTATIONS, InlineOperators
from octavo.ops.step import Batch, Cache, CacheShape
from octavo.quant.export.pt2.bucket import Bucket
from octavo.quant.export.pt2.dynamic_shapes import create_example_indices
from octavo.quant.export.pt2.static_attention import replace_attention, replace_operators
from octavo.quant.lowering.lower import Lowered

ENCODER_PROGRAM_NAMES = ("encode",)
DECODER_PROGRAM_NAMES = ("prefill", "decode")


@torch.no_grad()
def export_static_program(lowered: Lowered, bucket: Bucket, name: str) -> ExportedProgram:
    """Export the program `name`, which is "encode", "prefill" or "decode"."""
    module = create_static_module(lowered, inline_operators=True)
    # Operators cache constants such as Hadamard matrices. An eager call first keeps FakeTensors out of those caches.
    smallest_bucket = Bucket(tokens=1, sequences=1, context=1, cache=bucket.cache)
    module(*_create_example_inputs(lowered.cache, smallest_bucket, name))
    return torch.export.export(module, _create_example_inputs(lowered.cache, bucket, name))


def create_static_module(lowered: Lowered, *, inline_operators: bool) -> nn.Module:
    """Wrap the graph in the programs' signature. With `inline_operators`, it calls only ATen operators."""
    module_class = _EncoderProgram if lowered.cache is None else _DecoderProgram
    # The CPU's INT4 kernel rounds to bfloat16, unlike the ATen operators that a program inlines.
    graph = replace_operators(lowered.graph, {ops.linear_w4a16: REFERENCE_IMPLEMENTATIONS[ops.linear_w4a16]})
    return module_class(replace_attention(graph), inline_operators)


def _create_example_inputs(cache_shape: CacheShape | None, bucket: Bucket, name: str) -> tuple[Any, ...]:
    num_groups = bucket.sequences if name == "decode" else 1
    rows_per_group = 1 if name == "decode" else bucket.tokens
    # Tokens, positions, and segments or slots. One tensor passed three times would be traced as one input.
    row_inputs = [create_example_indices(num_groups * rows_per_group) for _ in range(3)]
    if cache_shape is None:
        return (*row_inputs, torch.ones(1, bucket.tokens, bucket.tokens, dtype=torch.bool))

    paging = bucket.paging
    page_table = create_example_indices(num_groups, paging.pages_per_sequence)
    mask = torch.ones(num_groups, rows_per_group, bucket.padded_context, dtype=torch.bool)
    static_shape = cache_shape._replace(static_paging=paging)
    kv_caches = static_shape.allocate(1 + paging.num_pages, paging.page_size, torch.device("cpu"))
    return (*row_inputs, page_table, mask, kv_caches)


class _StaticProgram(nn.Module):
    """Attention reads its mask from the step's `spans` field. The parameter names of `forward` are released."""

    def __init__(self, model: Callable[..., Tensor], inline_operators: bool) -> None:
        super().__init__()
        self.net = model  # the prefix of the constants' names in the program
        self._inline_operators = inline_operators

    def _run_model(self, *step: Batch | Cache) -> Tensor:
        if not self._inline_operators:
            return self.net(*step)
        with InlineOperators({ops.matmul: _compute_aten_matmul}):
            return self.net(*step)


class _EncoderProgram(_StaticProgram):
    def forward(self, tokens: Tensor, positions: Tensor, segments: Tensor, visible: Tensor) -> Tensor:
        all_rows = torch.arange(len(tokens))
        batch = Batch(tokens=tokens, positions=positions, segments=segments, spans=visible, outputs=all_rows)
        return self._run_model(batch)


class _DecoderProgram(_StaticProgram):
    def forward(
        self, tokens: Tensor, positions: Tensor, slots: Tensor, pages: Tensor, visible: Tensor, cache: list[Tensor]
    ) -> Tensor:
        all_rows = torch.arange(len(tokens))
        # A decoder reads no `segments`, and static attention no `decodes`, so any tensor serves for them.
        batch = Batch(tokens=tokens, positions=positions, segments=positions, spans=visible, outputs=all_rows)
        return self._run_model(batch, Cache(layers=cache, slots=slots, decodes=visible, pages=pages, lineage=None))


def _compute_aten_matmul(codes: Tensor, weight: Tensor) -> Tensor:
    """Replace `ops.matmul`, whose parameter names these are."""
    if codes.dtype == torch.int8:
        return torch._int_mm(codes, weight.T)
    return codes.float() @ weight.float().T
