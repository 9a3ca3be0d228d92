"""The compiled INT8 attention functions that replace the attention operators in a compiled graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from octavo import ops
from octavo.ops.cpu.decompositions import compute_nonpositive_exp
from octavo.ops.cpu.int8_attention import attend_decode_batch, attend_encoder_sequence, attend_query_block
from octavo.ops.cpu.int8_gemm import has_vnni
from octavo.ops.cpu.paged_attention import compute_int8_paged_attention
from octavo.ops.element_types import cast_output_
from octavo.ops.step import CacheShape, iter_spans
from octavo.quant.inductor.aoti_cache import CompiledFunction, DynamicDims

MAX_ENCODER_THREADS = 4  # an encoder's heads run sequentially, and one head is too little work for more threads

# Typical sizes of the dynamic dimensions. Inductor chooses its loop order and parallelism from them.
TYPICAL_QUERY_LEN = 128
TYPICAL_KV_LEN = 448
TYPICAL_NUM_SEQS = 12
TYPICAL_NUM_PAGES = 11
TYPICAL_CHUNKS_PER_PAGE = 4
TYPICAL_PAGES_PER_SEQ = 9
TYPICAL_ENCODER_SEQ_LEN = 180


def create_compiled_attention(cache_shape: CacheShape | None) -> Callable[..., Tensor] | None:
    """Return the replacement for a graph's attention operator, or None to keep it. An encoder has no `cache_shape`."""
    if cache_shape is not None:
        return create_decoder_attention(cache_shape.has_token_scales) if cache_shape.dtype == torch.int8 else None
    if has_vnni() and torch.get_num_threads() <= MAX_ENCODER_THREADS:
        return create_encoder_attention()
    return None


def _compile_attention(
    function: Callable[..., Tensor], name: str, dynamic_dims: Sequence[DynamicDims]
) -> Callable[..., Tensor]:
    """Compile `function`. Trailing optional arguments that `dynamic_dims` has no entries for must be None."""
    overrides = {Tensor.exp_: compute_nonpositive_exp}
    compiled_function = CompiledFunction(function, name=name, dynamic_dims=dynamic_dims, overrides=overrides)
    return lambda *arguments: compiled_function(*arguments[: len(dynamic_dims)])[0]


def create_decoder_attention(has_token_scales: bool) -> Callable[..., Tensor]:
    """Return a function with the keyword arguments of `ops.paged_attention`, for an INT8 KV cache."""
    cache_dims = {1: TYPICAL_NUM_PAGES, 3: TYPICAL_CHUNKS_PER_PAGE}
    block_dims = [
        {0: TYPICAL_QUERY_LEN},  # query
        {0: TYPICAL_QUERY_LEN},  # scale
        {1: TYPICAL_KV_LEN},  # keys
        {1: TYPICAL_KV_LEN},  # values
        {0: TYPICAL_QUERY_LEN, 1: TYPICAL_KV_LEN},  # mask
    ]
    decode_dims = [
        {0: TYPICAL_NUM_SEQS},  # query
        {0: TYPICAL_NUM_SEQS},  # scale
        cache_dims,  # kv_cache
        {0: TYPICAL_NUM_SEQS, 1: TYPICAL_PAGES_PER_SEQ},  # page_table
        {0: TYPICAL_NUM_SEQS},  # kv_starts
        {0: TYPICAL_NUM_SEQS},  # kv_lens
    ]
    if has_token_scales:
        block_dims.append({2: TYPICAL_KV_LEN})
        decode_dims.append(cache_dims)
    block_function = _compile_attention(attend_query_block, name="attend_query_block", dynamic_dims=block_dims)
    decode_function = _compile_attention(attend_decode_batch, name="attend_decode_batch", dynamic_dims=decode_dims)

    def run_paged_attention(**arguments: Any) -> Tensor:  # an FX target needs a `__name__`, which a partial lacks
        return compute_int8_paged_attention(**arguments, block_function=block_function, decode_function=decode_function)

    return run_paged_attention


def _compile_encoder_sequence(dtype: torch.dtype, has_token_scales: bool) -> Callable[..., Tensor]:
    """Compile `attend_encoder_sequence` together with the conversion of its output to `dtype`."""

    def attend(
        query: Tensor,
        scale: Tensor,
        key: Tensor,
        value: Tensor,
        value_scale: Tensor,
        zero_point: Tensor,
        token_scales: Tensor | None = None,
    ) -> Tensor:
        output = attend_encoder_sequence(query, scale, key, value, token_scales)
        return cast_output_(output * value_scale, dtype, zero_point)

    per_token = {0: TYPICAL_ENCODER_SEQ_LEN}
    dynamic_dims = [per_token, per_token, per_token, per_token, {}, {}]
    if has_token_scales:
        dynamic_dims.append({2: TYPICAL_ENCODER_SEQ_LEN})
    return _compile_attention(attend, name=f"attend_encoder_sequence {dtype}", dynamic_dims=dynamic_dims)


def create_encoder_attention() -> Callable[..., Tensor]:
    """Return a function with the arguments of `ops.attention`, for bidirectional attention with one span per sample."""
    get_compiled_function = functools.cache(_compile_encoder_sequence)

    def run_attention(
        query: Tensor, key: Tensor, value: Tensor, spans: Tensor, head_size: int, **options: Any
    ) -> Tensor:
        if key.dtype != torch.int8:
            return ops.attention(query, key, value, spans, head_size, **options)
        token_scales = None
        if options.get("key_token_scale") is not None:
            token_scales = torch.stack([options["key_token_scale"].T, options["value_token_scale"].T])
        attend = get_compiled_function(options["dtype"], has_token_scales=token_scales is not None)
        value_scale = options["value_scale"]
        num_heads = query.shape[1] // head_size
        scale = (options["query_scale"] * head_size**-0.5).expand(len(query), num_heads)
        # As a tensor input, the zero point does not specialize the compiled code to one layer.
        zero_point = torch.tensor([float(options.get("zero_point", 0))])
        outputs = []
        for query_start, query_len, _, _ in iter_spans(spans):
            rows = slice(query_start, query_start + query_len)
            sequence_scales = None if token_scales is None else token_scales[:, :, rows]
            output = attend(query[rows], scale[rows], key[rows], value[rows], value_scale, zero_point, sequence_scales)
            outputs.append(output)
        return torch.cat(outputs)

    return run_attention
