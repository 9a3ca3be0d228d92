"""A model's output projection and its input, from which logits are computed one chunk of tokens at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# A CPU chunk fits in the last-level cache. A GPU chunk is large enough for an efficient GEMM.
MAX_LOGITS_PER_CHUNK = {"cpu": 2**23, "cuda": 2**28}
CHUNK_ROW_MULTIPLE = 64
UPCAST_BLOCK_ROWS = 4096  # rows of a 16-bit weight that the CPU upcasts at a time


class Head(NamedTuple):
    """The logits `hidden @ weight.T + bias`, unevaluated. If `weight` is None, `hidden` is the logits."""

    hidden: Tensor  # [num_tokens, hidden_size]
    weight: Tensor | None  # [vocab_size, hidden_size]
    bias: Tensor | None = None  # [vocab_size]
    row_scale: Tensor | None = None  # for a quantized `hidden`, as in `ops.linear`
    column_scale: Tensor | None = None  # for a quantized `weight`, as in `ops.linear`

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    @property
    def num_tokens(self) -> int:
        return len(self.hidden)

    @property
    def vocab_size(self) -> int:
        return self.hidden.shape[1] if self.weight is None else len(self.weight)

    def select_rows(self, rows: slice) -> "Head":
        """Return the head of the tokens in `rows`."""
        row_scale = None if self.row_scale is None else self.row_scale[rows]
        return self._replace(hidden=self.hidden[rows], row_scale=row_scale)

    def to(self, device: torch.device) -> "Head":
        return Head._make(None if tensor is None else tensor.to(device) for tensor in self)

    def iter_chunks(self) -> Iterator[slice]:
        """Yield consecutive ranges of tokens whose logits are small enough to materialize."""
        max_rows = MAX_LOGITS_PER_CHUNK[self.device.type] // self.vocab_size
        chunk_rows = max(max_rows // CHUNK_ROW_MULTIPLE, 1) * CHUNK_ROW_MULTIPLE
        for start in range(0, self.num_tokens, chunk_rows):
            yield slice(start, start + chunk_rows)

    def compute_logits(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return new [num_tokens, vocab_size] logits in `dtype`, with no intermediate rounding to a narrower dtype."""
        hidden, weight, bias, row_scale, column_scale = self
        if weight is None:
            return hidden.to(dtype, copy=True)
        if column_scale is not None:
            return torch.ops.octavo.linear.default(hidden, row_scale, weight, column_scale, bias, dtype)
        if hidden.itemsize >= dtype.itemsize:
            logits = (hidden @ weight.T).to(dtype)
        elif hidden.is_cuda:
            logits = torch.mm(hidden, weight.T, out_dtype=dtype)
        else:  # `out_dtype` is not implemented on the CPU
            hidden = hidden.to(dtype)
            logits = torch.cat([hidden @ block.to(dtype).T for block in weight.split(UPCAST_BLOCK_ROWS)], dim=1)
        return logits if bias is None else logits.add_(bias)
