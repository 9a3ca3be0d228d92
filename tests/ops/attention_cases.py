"""A paged attention step on a random KV cache, and a token-by-token float64 oracle for it."""

import torch

NUM_HEADS = 6
NUM_KV_HEADS = 2
HEAD_SIZE = 16
MAX_KV_LEN = 320
PREFILLS = [(1, 1), (70, 70), (131, 300)]  # (query_len, kv_len)
DECODE_KV_LENS = [1, 64, 65, 257]
# Options of `create_paged_arguments` for an 8-bit cache. The windows are shorter and longer than a page.
CACHE_OPTIONS = [{"window": 5}, {"has_scale_cache": True}, {"window": 100, "has_scale_cache": True}]


def _create_operand(shape, dtype):
    if dtype == torch.float32:
        return torch.randn(shape)
    return (40 * torch.randn(shape)).clamp(-128, 127).to(dtype)


def create_paged_arguments(dtype, *, beams=1, page_size=64, per_token_scale=True, window=0, has_scale_cache=False):
    """Return keyword arguments of `ops.paged_attention`: decodes, then prefills, on pages in random order."""
    torch.manual_seed(0)
    num_sequences = len(DECODE_KV_LENS) + len(PREFILLS)
    num_pages = num_sequences * MAX_KV_LEN // page_size
    pages = (1 + torch.randperm(num_pages)).view(num_sequences, -1)

    lengths = [(beams, max(kv_len, beams)) for kv_len in DECODE_KV_LENS] + PREFILLS
    spans = []
    num_tokens = 0
    for page_table_row, (query_len, kv_len) in enumerate(lengths):
        spans.append([num_tokens, query_len, kv_len, page_table_row])
        num_tokens += query_len
    padding_span = [0, 0, 0, 0]
    lineage = torch.randint(2**beams, (num_sequences, MAX_KV_LEN), dtype=torch.int32)
    lineage[:, 0] = 2**beams - 1  # every beam descends from the first token

    arguments = {
        "query": _create_operand((num_tokens, NUM_HEADS * HEAD_SIZE), dtype),
        "layer": _create_operand((2, 1 + num_pages, NUM_KV_HEADS, page_size, HEAD_SIZE), dtype),
        "spans": torch.tensor([*spans[len(DECODE_KV_LENS) :], padding_span], dtype=torch.int32),
        "decodes": torch.tensor(spans[: len(DECODE_KV_LENS)], dtype=torch.int32),
        "pages": pages.int(),
        "lineage": lineage,
        "beams": beams,
    }
    if dtype != torch.float32:
        arguments["query_scale"] = 2e-3 * torch.rand(num_tokens if per_token_scale else 1, NUM_HEADS)
        arguments["value_scale"] = (0.5 + torch.rand(NUM_HEADS * HEAD_SIZE)) / 40
        arguments["dtype"] = torch.float32
    if window:
        arguments["window"] = window
    if has_scale_cache:
        arguments["scale_cache"] = _create_scale_cache(arguments["layer"], pages, spans)
    return arguments


def _create_scale_cache(layer, pages, spans):
    """Return scales that span a factor of 20, and NaN in the slots that no sequence has written."""
    page_size = layer.shape[3]
    scale_cache = torch.full((*layer.shape[:4], 1), torch.nan)
    for _, _, kv_len, page_table_row in spans:
        positions = torch.arange(kv_len)
        scales = 20 ** -torch.rand(kv_len, 2, NUM_KV_HEADS, 1)
        scale_cache[:, pages[page_table_row, positions // page_size], :, positions % page_size] = scales
    return scale_cache


def compute_expected_output(query, layer, spans, decodes, pages, lineage, beams, **options):
    """Compute softmax(q k / sqrt(d)) v for one token and head at a time, from explicit lists of key positions."""
    page_size = layer.shape[3]
    query = query.double().view(-1, NUM_HEADS, HEAD_SIZE) * options.get("query_scale", torch.ones(1, 1))[:, :, None]
    layer = layer.double() * options.get("scale_cache", 1)
    output = torch.zeros_like(query)
    for span in [*decodes.tolist(), *spans.tolist()]:
        query_start, query_len, kv_len, page_table_row = span
        ancestry = lineage[page_table_row].tolist()
        for offset in range(query_len):
            if span not in decodes.tolist():
                positions = torch.arange(kv_len - query_len + offset + 1)
            elif beams == 1:
                positions = torch.arange(kv_len)
            else:
                positions = torch.tensor([index for index in range(kv_len) if ancestry[index] & 2**offset])
            positions = positions[-options.get("window", 0) :]
            entries = layer[:, pages[page_table_row, positions // page_size], :, positions % page_size]
            for head in range(NUM_HEADS):
                keys, values = entries[:, :, head // (NUM_HEADS // NUM_KV_HEADS)].unbind(1)
                probs = (keys @ query[query_start + offset, head] / HEAD_SIZE**0.5).softmax(0)
                output[query_start + offset, head] = probs @ values
    return output.flatten(1) * options.get("value_scale", 1)
