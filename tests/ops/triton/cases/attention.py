import math

import torch

from octavo import ops
from octavo.ops.step import split_span
from tests.ops.triton.cases.common import DEVICE, FLOAT, FP8, INT8, Call, create_normal, create_positive, register_cases

PADDING_SPAN = (0, 0, 0, 0)
LLAMA_8B = {"heads": 32, "kv_heads": 8, "head_size": 128}
GPTJ_6B = {"heads": 16, "kv_heads": 16, "head_size": 256}


def create_span_table(spans):
    return torch.tensor(spans, dtype=torch.int32, device=DEVICE).view(-1, 4)


def split_for_gpu(spans, causal):
    return [chunk for span in spans for chunk in split_span(span, causal, torch.device("cuda"))]


def create_scale_arguments(dtype, num_scale_rows, heads, head_size, out_dtype=FLOAT):
    if dtype not in (INT8, FP8):
        return {}
    return {
        "query_scale": create_positive(num_scale_rows, heads, mean=1 / 800),
        "value_scale": create_positive(heads * head_size),
        "dtype": out_dtype,
        "zero_point": -3 if out_dtype == INT8 else 0,
    }


@register_cases(
    {"dtype": INT8, "causal": False, "out_dtype": INT8},
    {"dtype": FLOAT, "causal": True, "head_size": 48},
    {"dtype": torch.float32, "causal": False, "head_size": 16},
    {"dtype": INT8, "causal": True, "window": 50, "token_scales": True, "heads": 4, "kv_heads": 2},
    compiled_only=(
        {"dtype": INT8, "causal": False, "heads": 16, "kv_heads": 16},
        {"dtype": FLOAT, "causal": True, "head_size": 256},
        {"dtype": torch.float32, "causal": True, "head_size": 128},
        {"dtype": torch.float32, "causal": True, "head_size": 256},
    ),
)
def build_attention(
    dtype,
    causal,
    heads=2,
    kv_heads=1,
    head_size=64,
    out_dtype=FLOAT,
    lengths=(1, 64, 131),
    window=0,
    token_scales=False,
):
    spans = []
    num_tokens = 0
    for length in lengths:
        spans.append((num_tokens, length, length, num_tokens))
        num_tokens += length
    widths = [heads * head_size, kv_heads * head_size, kv_heads * head_size]
    query, key, value = create_normal(num_tokens, sum(widths), dtype=dtype).split(widths, 1)
    arguments = {
        "query": query,
        "key": key,
        "value": value,
        "spans": create_span_table([*split_for_gpu(spans, causal), PADDING_SPAN]),
        "head_size": head_size,
        "causal": causal,
        "window": window,
    }
    if token_scales:
        arguments["key_token_scale"] = create_positive(num_tokens, kv_heads)
        arguments["value_token_scale"] = create_positive(num_tokens, kv_heads, mean=0.01)
    num_scale_rows = 1 if out_dtype == INT8 else num_tokens
    return Call(ops.attention, arguments | create_scale_arguments(dtype, num_scale_rows, heads, head_size, out_dtype))


@register_cases(
    {"dtype": INT8},
    {"dtype": INT8, "beams": 3, "decodes": (65,), "prefills": ()},
    {"dtype": INT8, "beams": 4, "page_size": 192, "heads": 2, "kv_heads": 2},
    {"dtype": FP8, "decodes": (130,)},
    {"dtype": FLOAT, "head_size": 16},
    {"dtype": INT8, "window": 40, "token_scales": True, "heads": 4, "kv_heads": 2},
    {"dtype": INT8, "window": 20, "beams": 3, "prefills": ()},
    compiled_only=(
        {"dtype": INT8, **LLAMA_8B, "decodes": range(1, 2000, 131), "prefills": ((900, 1411),), "token_scales": True},
        {"dtype": FLOAT, **LLAMA_8B, "decodes": (3, 5000), "prefills": ((900, 1411),), "window": 1000},
        {"dtype": INT8, **GPTJ_6B, "beams": 4, "token_scales": True},
        {"dtype": INT8, **LLAMA_8B, "decodes": range(1, 2000, 31), "prefills": ((900, 1411),)},
        {"dtype": INT8, **LLAMA_8B, "decodes": (5000,), "prefills": ()},
        {"dtype": INT8, **GPTJ_6B, "beams": 4, "decodes": range(5, 2000, 97)},
        {"dtype": FLOAT, **GPTJ_6B, "beams": 4},
        {"dtype": torch.float32, **GPTJ_6B, "beams": 4},
    ),
)
def build_paged_attention(
    dtype,
    heads=3,
    kv_heads=1,
    head_size=64,
    beams=1,
    page_size=64,
    decodes=(4, 64, 129),
    prefills=((1, 1), (70, 150)),
    window=0,
    token_scales=False,
):
    """`decodes` holds each decoding request's kv_len, and `prefills` each other request's (query_len, kv_len)."""
    requests = [(beams, kv_len) for kv_len in decodes] + list(prefills)
    spans = []
    num_tokens = 0
    for request_index, (query_len, kv_len) in enumerate(requests):
        spans.append((num_tokens, query_len, kv_len, request_index))
        num_tokens += query_len
    pages_per_request = math.ceil(max(kv_len for _, kv_len in requests) / page_size)
    num_pages = len(requests) * pages_per_request
    mask_shape = (len(requests), pages_per_request * page_size)
    beam_mask = torch.randint(2**beams, mask_shape, dtype=torch.int32, device=DEVICE)
    for request_index, kv_len in enumerate(decodes):  # every beam attends to its own new token
        beam_mask[request_index, kv_len - beams : kv_len] = 2 ** torch.arange(beams)
    arguments = {
        "query": create_normal(num_tokens, heads * head_size, dtype=dtype),
        "layer": create_normal(2, num_pages, kv_heads, page_size, head_size, dtype=dtype),
        "spans": create_span_table(split_for_gpu(spans[len(decodes) :], causal=True)),
        "decodes": create_span_table([*spans[: len(decodes)], PADDING_SPAN]),
        "pages": torch.randperm(num_pages, device=DEVICE).int().view(-1, pages_per_request),
        "lineage": beam_mask if beams > 1 else None,
        "beams": beams,
        "window": window,
    }
    if token_scales:
        scale_cache = create_positive(2, num_pages, kv_heads, page_size, 1)
        for pages, (_, kv_len) in zip(arguments["pages"], requests, strict=True):  # unwritten slots may hold anything
            scale_cache[:, pages[(kv_len - 1) // page_size], :, (kv_len - 1) % page_size + 1 :] = torch.nan
        arguments["scale_cache"] = scale_cache
    return Call(ops.paged_attention, arguments | create_scale_arguments(dtype, num_tokens, heads, head_size))
