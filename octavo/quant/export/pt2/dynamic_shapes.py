"""Qlevel 4 as one program of `torch.ops.octavo` operators, with dynamic shapes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from octavo.ops.step import PAGE_SIZE, Batch, Cache
from octavo.quant.lowering.lower import Lowered

PROGRAM_NAME = "graph"


@torch.no_grad()
def export_dynamic_program(lowered: Lowered) -> ExportedProgram:
    # The example sizes are distinct and above 1, so that the tracer neither equates nor specializes any of them.
    num_tokens = 11
    token_dimension = {0: Dim("tokens")}
    dynamic_rows = {0: Dim.DYNAMIC}
    examples: dict[str, tuple[Any, Any]] = {  # input name -> (example value, dynamic dimensions)
        "tokens": (create_example_indices(num_tokens), token_dimension),
        "positions": (create_example_indices(num_tokens), token_dimension),
        "segments": (create_example_indices(num_tokens), token_dimension),
        "spans": (create_example_indices(3, 4), dynamic_rows),
        "outputs": (create_example_indices(5), dynamic_rows),
    }
    if lowered.cache is not None:
        dynamic_table = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
        cache_dimensions = {1: Dim("pages"), 3: Dim("page_size")}
        kv_caches = lowered.cache.allocate(7, PAGE_SIZE, torch.device("cpu"))
        examples |= {
            "cache": (kv_caches, [cache_dimensions] * len(kv_caches)),
            "slots": (create_example_indices(num_tokens), token_dimension),
            "decodes": (create_example_indices(6, 4), dynamic_rows),
            "pages": (create_example_indices(9, 13), dynamic_table),
            "lineage": (create_example_indices(9, 17), dynamic_table),
            "beams": (2, Dim.DYNAMIC),
        }
    module = _EncoderProgram(lowered.graph) if lowered.cache is None else _DecoderProgram(lowered.graph)
    inputs = tuple(value for value, _ in examples.values())
    dynamic_shapes = {name: dimensions for name, (_, dimensions) in examples.items()}
    return torch.export.export(module, inputs, dynamic_shapes=dynamic_shapes)


def create_example_indices(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.int32)


class DynamicShapeRunner:
    """Calls a loaded program with the `(batch, cache)` signature of a lowered graph."""

    def __init__(self, program: Callable[..., Tensor]) -> None:
        self._program = program

    def __call__(self, batch: Batch, cache: Cache | None = None) -> Tensor:
        batch_inputs = (batch.tokens, batch.positions, batch.segments, batch.spans, batch.outputs)
        if cache is None:
            return self._program(*batch_inputs)
        # The program needs a tensor even with one beam, when it does not read it.
        lineage = cache.pages if cache.lineage is None else cache.lineage
        return self._program(*batch_inputs, cache.layers, cache.slots, cache.decodes, cache.pages, lineage, cache.beams)


class _EncoderProgram(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.net = model  # the prefix of the constants' names in the program

    def forward(self, tokens: Tensor, positions: Tensor, segments: Tensor, spans: Tensor, outputs: Tensor) -> Tensor:
        return self.net(Batch(tokens=tokens, positions=positions, segments=segments, spans=spans, outputs=outputs))


class _DecoderProgram(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.net = model

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        segments: Tensor,
        spans: Tensor,
        outputs: Tensor,
        cache: list[Tensor],
        slots: Tensor,
        decodes: Tensor,
        pages: Tensor,
        lineage: Tensor,
        beams: int,
    ) -> Tensor:
        return self.net(
            Batch(tokens=tokens, positions=positions, segments=segments, spans=spans, outputs=outputs),
            Cache(layers=cache, slots=slots, decodes=decodes, pages=pages, lineage=lineage, beams=beams),
        )
