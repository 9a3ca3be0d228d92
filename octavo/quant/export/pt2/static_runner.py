"""Running an engine step of any size as calls of programs with static shapes."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from octavo.ops.reference.masks import build_beam_mask, build_causal_mask
from octavo.ops.step import Batch, Cache
from octavo.quant.export.pt2.bucket import Bucket


class StaticShapeRunner:
    """Calls programs, keyed by name, with the `(batch, cache)` signature of a lowered graph."""

    def __init__(self, programs: Mapping[str, Callable[..., Tensor]], bucket: Bucket) -> None:
        self._programs = programs
        self._bucket = bucket

    def __call__(self, batch: Batch, cache: Cache | None = None) -> Tensor:
        if cache is None:
            logits = list(self._run_encoder(batch))
        else:
            # A step's decode rows precede its prefill rows.
            logits = [*self._run_decodes(batch, cache), *self._run_prefills(batch, cache)]
        return torch.cat(logits)[batch.outputs]

    def _run_encoder(self, batch: Batch) -> Iterator[Tensor]:
        """Yield the logits of each sequence, from one call per sequence."""
        num_rows = self._bucket.tokens
        starts = (batch.positions == 0).nonzero().flatten().tolist()
        ends = [*starts[1:], len(batch.tokens)]
        for start, end in zip(starts, ends):
            is_token = torch.arange(num_rows, device=batch.tokens.device) < end - start
            logits = self._programs["encode"](
                _pad_rows(batch.tokens[start:end], num_rows),
                _pad_rows(batch.positions[start:end], num_rows),
                _pad_rows(batch.segments[start:end], num_rows),
                is_token.repeat(1, num_rows, 1),
            )
            yield logits[: end - start]

    def _run_decodes(self, batch: Batch, cache: Cache) -> Iterator[Tensor]:
        """Yield the logits of the decode rows, `bucket.sequences` at a time. Each beam is one row."""
        num_keys = self._bucket.padded_context
        _, _, kv_lengths, table_rows = cache.decodes.repeat_interleave(cache.beams, dim=0).T
        mask = build_causal_mask(kv_lengths - 1, num_keys)
        if cache.lineage is not None:
            beam_indices = torch.arange(len(table_rows), device=mask.device) % cache.beams
            mask &= build_beam_mask(cache.lineage[table_rows, :num_keys], beam_indices)

        num_rows = self._bucket.sequences
        for start in range(0, len(table_rows), num_rows):
            rows = slice(start, start + num_rows)
            page_table = _pad_rows(cache.pages[table_rows[rows]], num_rows)
            yield self._call_decoder("decode", batch, cache, start=start, page_table=page_table, mask=mask[rows])

    def _run_prefills(self, batch: Batch, cache: Cache) -> Iterator[Tensor]:
        """Yield the logits of each prefill span, `bucket.tokens` rows at a time."""
        num_rows = self._bucket.tokens
        for query_start, query_length, kv_length, table_row in sorted(batch.spans.tolist()):
            positions = torch.arange(kv_length - query_length, kv_length, device=batch.tokens.device)
            page_table = cache.pages[table_row][None]
            for offset in range(0, query_length, num_rows):
                mask = build_causal_mask(positions[offset : offset + num_rows], self._bucket.padded_context)
                start = query_start + offset
                yield self._call_decoder("prefill", batch, cache, start=start, page_table=page_table, mask=mask)

    def _call_decoder(
        self, name: str, batch: Batch, cache: Cache, *, start: int, page_table: Tensor, mask: Tensor
    ) -> Tensor:
        """Run the program `name` on the `len(mask)` rows from `start`, and return their logits."""
        num_rows = self._bucket.tokens if name == "prefill" else self._bucket.sequences
        rows = slice(start, start + len(mask))
        padded_mask = _pad_rows(mask, num_rows)
        padded_mask[len(mask) :, 0] = True  # a padding row without a key would write NaN to the null page
        logits = self._programs[name](
            _pad_rows(batch.tokens[rows], num_rows),
            _pad_rows(batch.positions[rows], num_rows),
            _pad_rows(cache.slots[rows], num_rows),
            page_table,
            padded_mask.view(len(page_table), -1, self._bucket.padded_context),
            cache.layers,
        )
        return logits[: len(mask)]


def _pad_rows(x: Tensor, num_rows: int) -> Tensor:
    return torch.cat([x, x.new_zeros(num_rows - len(x), *x.shape[1:])])
