"""A token's log-probability and its most likely alternatives, packed into int32 for the copy to the host."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.generators.sampling_params import MAX_TOP_LOGPROBS

LOGPROBS_WIDTH = 1 + 2 * MAX_TOP_LOGPROBS


class TokenLogprobs(NamedTuple):
    """From the model's own distribution, before temperature, penalties and truncation."""

    logprob: float
    top_logprobs: dict[int, float]  # by token id, most likely first


def pack_logprobs(logprobs: Tensor, tokens: Tensor) -> Tensor:
    """Map float32 `[num_rows, vocab_size]` and `[num_rows]` tokens to int32 `[num_rows, LOGPROBS_WIDTH]`."""
    logprobs = F.pad(logprobs, (0, max(MAX_TOP_LOGPROBS - logprobs.shape[1], 0)), value=-torch.inf)
    top_logprobs, top_tokens = logprobs.topk(MAX_TOP_LOGPROBS)
    values = torch.cat([logprobs.gather(1, tokens.long()[:, None]), top_logprobs], 1)
    return torch.cat([values.view(torch.int32), top_tokens.int()], 1)


def unpack_logprobs(packed: np.ndarray, num_top: int) -> TokenLogprobs:
    logprob, *top_logprobs = packed[: 1 + num_top].view(np.float32).tolist()
    top_tokens = packed[1 + MAX_TOP_LOGPROBS :].tolist()
    return TokenLogprobs(logprob, dict(zip(top_tokens, top_logprobs)))
