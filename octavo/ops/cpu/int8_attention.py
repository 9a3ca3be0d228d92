"""Fixed-point attention on INT8 operands, as traceable functions that Inductor can compile.

Both GEMMs accumulate integers exactly, so results do not depend on prefill chunking or batch composition. In each
function, `scale` is the query's scale times head_size ** -0.5, and the result is float32, before the value's scale.

Per-token scales of K multiply the scores. Those of V multiply the probabilities, relative to the largest one that the
query attends to, so that the second GEMM stays in integers.
"""

import torch
from torch import Tensor

from octavo.ops.cpu.inductor_utils import add_tensors, materialize, unpack_int8x4
from octavo.ops.cpu.int8_gemm import compute_int8_gemm, has_vnni

# The fixed-point value of each query's largest unnormalized probability.
DECODER_PROB_SCALE = 2**20
ENCODER_PROB_SCALE = 2**14 - 1  # two digits suffice for an encoder's short sequences

DIGIT_BITS = 7  # with VNNI, probabilities are split into non-negative INT8 digits
DIGIT_MASK = 2**DIGIT_BITS - 1
KV_CHUNK_SIZE = 16  # a sum of this many probability x value terms fits in int32


def _compute_fixed_point_probs_(scores: Tensor, scale: Tensor, prob_scale: int) -> Tensor:
    """Return int32 `round(exp((scores - row_max) * scale) * prob_scale)`. Overwrites the float32 `scores`."""
    row_max = scores.amax(-1, keepdim=True)
    probs = scores.sub_(row_max).mul_(scale).exp_()
    return materialize(probs.mul_(prob_scale).round_().int())


def _fold_value_scales(probs: Tensor, value_scales: Tensor) -> tuple[Tensor, Tensor]:
    """Return int32 `probs * value_scales / max_scale`, and `max_scale`. Masked keys must have a scale of 0."""
    max_scale = value_scales.amax(-1, keepdim=True)
    relative_scales = value_scales * max_scale.reciprocal()
    return materialize(probs.float().mul_(relative_scales).round_().int()), max_scale


def _multiply_probs_by_values(probs: Tensor, values: Tensor, prob_scale: int) -> Tensor:
    """Multiply int32 [..., kv_len] by INT8 [kv_len, head_size] exactly, and round the result to float32."""
    if not has_vnni():
        acc = torch.mm(probs.flatten(0, -2).double(), values.double())
        return acc.unflatten(0, probs.shape[:-1]).float()
    shifts = torch.arange(0, prob_scale.bit_length(), DIGIT_BITS, dtype=torch.int32)[:, None]
    digits = materialize(((probs[..., None, :] >> shifts) & DIGIT_MASK).to(torch.int8))  # [..., num_digits, kv_len]
    acc = compute_int8_gemm(digits.flatten(0, -2), values.T).unflatten(0, digits.shape[:-1])
    digit_accs = acc.long().unbind(-2)
    return add_tensors(digit_acc << (DIGIT_BITS * index) for index, digit_acc in enumerate(digit_accs)).float()


def _sum_values(probs: Tensor, values: Tensor, value_scales: Tensor | None, prob_scale: int) -> Tensor:
    """Return the sum of the scaled `values` weighted by `probs`, before the division by the sum of `probs`."""
    if value_scales is None:
        return _multiply_probs_by_values(probs, values, prob_scale)
    scaled_probs, max_scale = _fold_value_scales(probs, value_scales)
    return _multiply_probs_by_values(scaled_probs, values, prob_scale) * max_scale


def attend_encoder_sequence(
    query: Tensor, scale: Tensor, key: Tensor, value: Tensor, token_scales: Tensor | None = None
) -> Tensor:
    """Compute bidirectional attention within one sequence.

    The operands and the result are [seq_len, num_heads * head_size], and `scale` is [seq_len, num_heads].
    `token_scales` is float32 [2, num_heads, seq_len], for K and V.
    """
    num_heads = scale.shape[1]
    queries = query.chunk(num_heads, dim=1)
    scales = scale.chunk(num_heads, dim=1)
    keys = key.chunk(num_heads, dim=1)
    values = value.chunk(num_heads, dim=1)
    outputs = []
    for head in range(num_heads):
        scores = compute_int8_gemm(queries[head], keys[head]).float()
        value_scales = None
        if token_scales is not None:
            key_scales, value_scales = token_scales[:, head]
            scores.mul_(key_scales)
        probs = _compute_fixed_point_probs_(scores, scales[head], ENCODER_PROB_SCALE)
        acc = _sum_values(probs, values[head], value_scales, ENCODER_PROB_SCALE)
        outputs.append(acc / probs.float().sum(1, keepdim=True))
    return torch.cat(outputs, dim=1)


def attend_query_block(
    query: Tensor, scale: Tensor, keys: Tensor, values: Tensor, mask: Tensor, token_scales: Tensor | None = None
) -> Tensor:
    """Compute masked attention for consecutive queries of one sequence. The result is shaped like `query`.

    Args:
        query: INT8 [query_len, num_kv_heads, queries_per_kv, head_size].
        scale: Float32 [query_len, num_kv_heads, queries_per_kv, 1].
        keys, values: INT8 [num_kv_heads, kv_len, head_size].
        mask: [query_len, kv_len], nonzero where the query attends to the key.
        token_scales: Float32 [2, num_kv_heads, kv_len], for K and V. Those of masked keys may be NaN.
    """
    mask = mask[:, None].bool()
    outputs = []
    for kv_head, (head_keys, head_values) in enumerate(zip(keys, values)):
        scores = compute_int8_gemm(query[:, kv_head].flatten(0, 1), head_keys).unflatten(0, (query.shape[0], -1))
        scores = scores.float()
        value_scales = None
        if token_scales is not None:
            scores.mul_(token_scales[0, kv_head])
            value_scales = torch.where(mask, token_scales[1, kv_head], 0)
        scores = torch.where(mask, scores, -torch.inf)
        probs = _compute_fixed_point_probs_(scores, scale[:, kv_head], DECODER_PROB_SCALE)
        acc = _sum_values(probs, head_values, value_scales, DECODER_PROB_SCALE)
        outputs.append(acc / probs.sum(2, keepdim=True))
    return torch.stack(outputs, dim=1)


def attend_decode_batch(
    query: Tensor,
    scale: Tensor,
    kv_cache: Tensor,
    page_table: Tensor,
    kv_starts: Tensor,
    kv_lens: Tensor,
    scale_cache: Tensor | None = None,
) -> Tensor:
    """Compute `attend_query_block` for one query per sequence. It is fast only when compiled, which fuses the gather.

    `query` and `kv_cache` are both INT8, or both viewed as int32 words (see `unpack_int8x4`); `width` is their number
    of elements per head.

    Args:
        query: [num_seqs, num_kv_heads, queries_per_kv, width].
        scale: Float32 [num_seqs, num_kv_heads, queries_per_kv, 1].
        kv_cache: [2, num_pages, num_kv_heads, chunks_per_page, KV_CHUNK_SIZE, width].
        page_table: Int32 [num_seqs, pages_per_seq].
        kv_starts, kv_lens: Int32 [num_seqs]. A query attends to the keys in [kv_start, kv_len).
        scale_cache: Float32 [2, num_pages, num_kv_heads, chunks_per_page, KV_CHUNK_SIZE].

    Returns:
        [num_seqs, num_kv_heads, queries_per_kv, head_size].
    """
    # Dimensions from here on: 0 sequence, 1 KV head, 2 query head, 3 page, 4 chunk, 5 token, 6 element.
    keys, values = kv_cache[:, page_table].transpose(2, 3)[:, :, :, None]
    byte_pairs = zip(unpack_int8x4(query[..., None, None, None, :]), unpack_int8x4(keys))
    terms = (materialize(query_byte.float()) * key_byte.float() for query_byte, key_byte in byte_pairs)
    scores = add_tensors(terms).sum(6)

    flat_scores = scores.flatten(3)
    key_indices = torch.arange(flat_scores.shape[3])
    mask = (key_indices >= kv_starts[:, None, None, None]) & (key_indices < kv_lens[:, None, None, None])
    if scale_cache is not None:
        token_scales = materialize(scale_cache[:, page_table].transpose(2, 3)).flatten(3)
        key_scales, value_scales = token_scales[:, :, :, None]
        flat_scores = flat_scores * key_scales
    probs = _compute_fixed_point_probs_(torch.where(mask, flat_scores, -torch.inf), scale, DECODER_PROB_SCALE)
    prob_sum = probs.sum(3, keepdim=True)
    if scale_cache is not None:
        probs, max_scale = _fold_value_scales(probs, torch.where(mask, value_scales, 0))

    chunk_probs = probs.view(*scores.shape, 1)
    chunk_accs = [(chunk_probs * value_byte.int()).sum(5, dtype=torch.int32) for value_byte in unpack_int8x4(values)]
    acc = torch.stack([chunk_acc.sum((3, 4)) for chunk_acc in chunk_accs], dim=4).flatten(3)  # int64
    return acc / prob_sum if scale_cache is None else acc * max_scale / prob_sum
