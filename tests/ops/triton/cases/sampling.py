import torch

from octavo.ops.reference import sampling
from tests.ops.triton.cases.common import DEVICE, Call, create_normal, register_cases

# The temperature, top_k and top_p of each row.
ROW_OPTIONS = [(0, 0, 1), (1.3, 0, 1), (0.6, 0, 0.9), (1.3, 0, 0.2), (5, 3, 1), (1.3, 1, 1), (5, 40, 0.9), (5, 4, 0.6)]


@register_cases(
    {"vocab_size": 301, "dtype": torch.bfloat16},
    {"vocab_size": 20001, "dtype": torch.float32, "truncated": False},
    compiled_only=(
        {"vocab_size": 301, "dtype": torch.float32},
        {"vocab_size": 128256, "dtype": torch.bfloat16},
    ),
)
def build_sample_tokens(vocab_size, dtype, truncated=True):
    """bfloat16 logits have ties, and some logits are masked."""
    options = torch.tensor(ROW_OPTIONS, device=DEVICE)
    logits = create_normal(len(options), vocab_size, std=5)
    logits[::2] -= 40  # these rows' thresholds are negative
    logits[:, ::7] = -torch.inf
    logits[-2, 20:] = -torch.inf  # fewer finite logits than top_k
    arguments = {
        "logits": logits.to(dtype),
        "temperature": options[:, 0],
        "uniform": torch.rand(len(options), device=DEVICE),
        "top_k": options[:, 1].int() if truncated else None,
        "top_p": options[:, 2] if truncated else None,
    }
    return Call(sampling.sample_tokens, arguments)
