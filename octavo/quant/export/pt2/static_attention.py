"""The attention operators at static shapes, with a boolean attention mask as their `spans` argument.

Graph nodes pass arguments by keyword, so the parameter names are those of the operators' schemas.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, fx

from octavo import ops
from octavo.ops.reference.attention import attend_with_mask, view_as_heads
from octavo.ops.reference.masks import limit_to_window


def attend_packed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Tensor,
    head_size: int,
    causal: bool,
    window: int = 0,
    key_token_scale: Tensor | None = None,
    value_token_scale: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Replace `ops.attention`. The mask `spans` is bool [1, num_tokens, num_tokens], and includes any causality."""
    if key_token_scale is not None and value_token_scale is not None:
        options["key_token_scale"] = view_as_heads(key_token_scale, head_size=1)
        options["value_token_scale"] = view_as_heads(value_token_scale, head_size=1)
    mask = limit_to_window(spans, window)
    return attend_with_mask(query, view_as_heads(key, head_size), view_as_heads(value, head_size), mask, **options)


def attend_paged(
    query: Tensor,
    layer: Tensor,
    spans: Tensor,
    decodes: Tensor,
    pages: Tensor,
    lineage: Tensor | None,
    beams: int,
    window: int = 0,
    scale_cache: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Replace `ops.paged_attention`. The mask makes `decodes`, `lineage` and `beams` unnecessary.

    Args:
        query: [num_groups * rows_per_group, num_heads * head_size].
        layer: The KV cache, [2, num_pages, num_kv_heads, page_size, head_size].
        spans: The mask, bool [num_groups, rows_per_group, pages_per_sequence * page_size].
        pages: The page table, int32 [num_groups, pages_per_sequence].
        window: The sliding window, which the mask does not include because it may differ between layers.
        scale_cache: The per-token scales, shaped like `layer` with a head_size of 1.
    """

    def gather_sequences(cache: Tensor) -> Tensor:
        return cache.index_select(1, pages.flatten()).unflatten(1, pages.shape).transpose(2, 3).flatten(3, 4)

    keys, values = gather_sequences(layer)
    if scale_cache is not None:
        options["key_token_scale"], options["value_token_scale"] = gather_sequences(scale_cache)
    return attend_with_mask(query, keys, values, limit_to_window(spans, window), **options)


def replace_attention(module: fx.GraphModule) -> fx.GraphModule:
    """Return a copy of `module` that calls the static-shape attention functions."""
    return replace_operators(module, {ops.attention: attend_packed, ops.paged_attention: attend_paged})


def replace_operators(module: fx.GraphModule, replacements: Mapping[Any, Callable[..., Tensor]]) -> fx.GraphModule:
    """Return a copy of `module` that shares its tensors, and calls `replacements[operator]` instead of `operator`."""
    graph = copy.deepcopy(module.graph)
    for node in graph.nodes:
        if node.target in replacements:
            node.target = replacements[node.target]
    return fx.GraphModule(module, graph)
