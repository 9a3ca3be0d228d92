"""One forward pass of a lowered graph over a single token sequence."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from octavo.generators.prompt_logits import run_teacher_forced
from octavo.ops.step import CacheShape, Sample, iter_batches


@torch.inference_mode()
def run_forward(
    graph: Callable[..., Tensor],
    cache_shape: CacheShape | None,
    tokens: Sequence[int],
    device: torch.device,
    num_decode_steps: int = 0,
) -> Tensor:
    """Return float32 logits `[len(tokens), num_outputs]`. An encoder has no `cache_shape` and no decode steps."""
    if cache_shape is not None:
        chunks = run_teacher_forced(graph, cache_shape, tokens, device, num_decode_steps)
        return torch.cat(list(chunks)).float()
    _, batch = next(iter(iter_batches([Sample(tokens)], len(tokens), False, device)))
    return graph(batch).float()
