"""Boolean attention masks, in which True means that the query attends to the key."""

import torch
from torch import Tensor


def build_causal_mask(query_positions: Tensor, num_keys: int, window: int = 0) -> Tensor:
    """Return the [num_queries, num_keys] mask of keys at or before each of `query_positions` ([num_queries]).

    A nonzero `window` keeps only that many keys per query, the query's own included.
    """
    key_positions = torch.arange(num_keys, device=query_positions.device)
    mask = key_positions <= query_positions[:, None]
    if window:
        mask = mask & (key_positions > query_positions[:, None] - window)
    return mask


def build_beam_mask(ancestry: Tensor, beam_indices: Tensor) -> Tensor:
    """Return the [num_queries, num_keys] mask of keys that each query's beam descends from.

    Args:
        ancestry: Rows of `Cache.lineage`: int32 [num_keys], or [num_queries, num_keys].
        beam_indices: Integer [num_queries], each query's beam within its sequence.
    """
    return ((ancestry >> beam_indices[:, None]) & 1).bool()


def limit_to_window(mask: Tensor, window: int) -> Tensor:
    """Keep only the last `window` keys that each query of `mask` ([..., num_keys]) attends to. 0 keeps all.

    Keys are counted, because under beam search the beams' keys are interleaved and an index is not a position.
    """
    if window == 0 or mask.shape[-1] <= window:
        return mask
    key_counts = mask.cumsum(-1, dtype=torch.int32)
    return mask & (key_counts > key_counts[..., -1:] - window)
