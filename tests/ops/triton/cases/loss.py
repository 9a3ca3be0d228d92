import torch

from octavo.ops.head import Head
from octavo.ops.reference import loss
from tests.ops.triton.cases.common import (
    DEVICE,
    FLOAT,
    FP8,
    INT8,
    Call,
    create_normal,
    create_positive,
    get_unit_output_scale,
    register_cases,
)

LOGIT_STD = 3


def create_head(m, k, n, dtype):
    hidden = create_normal(m, k, dtype=dtype)
    if dtype == FLOAT:
        return Head(hidden, create_normal(n, k, dtype=FLOAT, std=LOGIT_STD * k**-0.5), create_normal(n, dtype=FLOAT))
    column_scale = create_positive(n, mean=LOGIT_STD * get_unit_output_scale(k))
    return Head(hidden, create_normal(n, k, dtype=dtype), row_scale=create_positive(m, 1), column_scale=column_scale)


@register_cases(
    {"m": 1, "k": 72, "n": 50},
    {"m": 133, "k": 80, "n": 301},
    {"m": 133, "k": 80, "n": 301, "dtype": INT8, "teacher": True},
    compiled_only=(
        {"m": 1031, "k": 4096, "n": 50401},
        {"m": 300, "k": 4096, "n": 128256, "teacher": True},
        {"m": 17000, "k": 64, "n": 128256},
        {"m": 300, "k": 4096, "n": 50401, "dtype": INT8},
        {"m": 300, "k": 4096, "n": 50401, "dtype": FP8, "teacher": True},
    ),
)
def build_token_losses(m, k, n, dtype=FLOAT, teacher=False):
    target = create_head(m, k + 16, n, FLOAT) if teacher else torch.randint(n, (m,), device=DEVICE)
    return Call(loss.compute_token_losses, {"head": create_head(m, k, n, dtype), "target": target})


@register_cases(
    {"n": 301},
    {"n": 20001, "teacher": True},
    compiled_only=({"n": 128256, "dtype": FLOAT}, {"n": 50401, "dtype": FLOAT, "teacher": True}),
)
def build_logit_gradients(n, dtype=torch.float32, teacher=False):
    num_tokens = 5
    if teacher:
        target = create_normal(num_tokens, n, dtype=dtype, std=LOGIT_STD)
    else:
        target = torch.randint(n, (num_tokens,), device=DEVICE)
    arguments = {
        "logits": create_normal(num_tokens, n, dtype=dtype, std=LOGIT_STD),
        "target": target,
        "scale": create_positive(num_tokens),
    }
    return Call(loss.logit_gradients, arguments, mutated=("logits",))
