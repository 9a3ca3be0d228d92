"""The flash attention kernel for packed sequences, paged prefill and paged decode, and its split-KV reduction.

A program computes one span for HEADS_PER_PROGRAM query heads. Its tile rows are (token, head) pairs, so in decode a
whole GQA group and all beams share one read of the KV cache. Q @ K.T is an 8-bit dot if the operands are quantized.
"""

import triton
import triton.language as tl

from octavo.ops.triton.utils import IS_INTERPRETER, LOG2_E, NEG_INF, quantize, wait_for_previous_kernel

INITIAL_ROW_MAX = tl.constexpr(-1e30)  # finite, so that a fully masked row gives no NaN
MIN_ROW_SUM = tl.constexpr(1e-30)
# Probabilities times small per-token value scales would be subnormal in float16. This factor is divided out again.
VALUE_SCALE_HEADROOM = tl.constexpr(64.0)
SPAN_FIELDS = tl.constexpr(4)  # query_start, query_len, kv_len, kv_index
# Converts four INT8 values to float16 without `cvt`, which competes with exp2 for the special-function unit.
# The byte (value + 128) under the exponent byte 0x64 is the float16 number 1152 + value.
INT8X4_TO_FLOAT16X4_ASM = tl.constexpr("""{
    .reg .b32 biased, offset;
    mov.b32 offset, 0x64806480;
    xor.b32 biased, $2, 0x80808080;
    prmt.b32 $0, biased, 0x64646464, 0x4140;
    prmt.b32 $1, biased, 0x64646464, 0x4342;
    sub.f16x2 $0, $0, offset;
    sub.f16x2 $1, $1, offset;
}""")


@triton.jit
def upcast_values(v: tl.tensor) -> tl.tensor:
    """Convert an 8-bit tile to float16. Wider types are returned unchanged."""
    if v.dtype == tl.int8 and not IS_INTERPRETER:
        v = tl.inline_asm_elementwise(INT8X4_TO_FLOAT16X4_ASM, "=r,=r,r", [v], dtype=tl.float16, is_pure=True, pack=4)
    elif v.dtype.primitive_bitwidth == 8:
        v = v.to(tl.float16)
    return v


@triton.jit(do_not_specialize=["zero_point", "page_table_stride", "beam_mask_stride"])
def flash_attention_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,  # packed [num_tokens, NUM_KV_HEADS * HEAD_SIZE], or a cache if there is a page table
    v_ptr: tl.tensor,
    out_ptr: tl.tensor,
    q_scale_ptr: tl.tensor,
    v_scale_ptr: tl.tensor,
    k_token_scale_ptr: tl.tensor,  # per token and KV head, laid out like `k_ptr` with a head size of 1; or None
    v_token_scale_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    beam_mask_ptr: tl.tensor,  # bit b of entry [kv_index, position] is set if beam b attends to that position
    split_out_ptr: tl.tensor,  # with split-KV, the output [num_rows, NUM_HEADS, num_splits, HEAD_SIZE]; else None
    split_lse_ptr: tl.tensor,  # the base-2 log-sum-exp of each split
    zero_point: tl.tensor,
    page_table_stride: tl.tensor,
    beam_mask_stride: tl.tensor,
    Q_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    Q_SCALE_STRIDE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    IS_CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,  # the maximum number of keys that a causal query attends to; 0 is no limit
    HEADS_PER_PROGRAM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    SPLIT_MASKED_LOOP: tl.constexpr,
) -> None:
    """Grid: (num_spans * NUM_HEADS / HEADS_PER_PROGRAM, num_splits)."""
    wait_for_previous_kernel()
    PROGRAMS_PER_SPAN: tl.constexpr = NUM_HEADS // HEADS_PER_PROGRAM
    span_ptr = spans_ptr + tl.program_id(0) // PROGRAMS_PER_SPAN * SPAN_FIELDS
    first_head = tl.program_id(0) % PROGRAMS_PER_SPAN * HEADS_PER_PROGRAM
    query_start = tl.load(span_ptr)
    query_len = tl.load(span_ptr + 1)
    kv_len = tl.load(span_ptr + 2)
    kv_index = tl.load(span_ptr + 3).to(tl.int64)  # the first packed row of the keys, or the page table's row
    if query_len == 0:
        return

    tokens = tl.arange(0, BLOCK_M) // HEADS_PER_PROGRAM
    heads = first_head + tl.arange(0, BLOCK_M) % HEADS_PER_PROGRAM
    rows = (query_start + tokens).to(tl.int64)
    offs_n = tl.arange(0, BLOCK_N)
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    cols = heads[:, None] * HEAD_SIZE + offs_d
    q_mask = (tokens < query_len)[:, None] & (offs_d < HEAD_SIZE)
    q = tl.load(q_ptr + rows[:, None] * Q_STRIDE + cols, mask=q_mask, other=0.0)
    qk_scale = tl.full((BLOCK_M,), LOG2_E * HEAD_SIZE**-0.5, tl.float32)  # the softmax uses exp2
    if q_scale_ptr is not None:
        qk_scale *= tl.load(q_scale_ptr + rows * Q_SCALE_STRIDE + heads, mask=tokens < query_len, other=1.0)

    kv_head = first_head // (NUM_HEADS // NUM_KV_HEADS)
    if page_table_ptr is None:
        k_ptr = k_ptr + kv_index * K_STRIDE + kv_head * HEAD_SIZE
        v_ptr = v_ptr + kv_index * V_STRIDE + kv_head * HEAD_SIZE
    else:
        k_ptr += kv_head * PAGE_SIZE * HEAD_SIZE
        v_ptr += kv_head * PAGE_SIZE * HEAD_SIZE
        page_table_ptr += kv_index * page_table_stride
    if beam_mask_ptr is not None:
        beam_mask_ptr += kv_index * beam_mask_stride
    first_row_kv_len = kv_len - query_len + 1 if IS_CAUSAL else kv_len
    row_kv_len = first_row_kv_len + (tokens if IS_CAUSAL else tl.zeros_like(tokens))
    window_start = tl.maximum(first_row_kv_len - WINDOW, 0) // BLOCK_N * BLOCK_N if WINDOW > 0 else 0
    split_len = tl.cdiv(tl.cdiv(kv_len - window_start, BLOCK_N), tl.num_programs(1)) * BLOCK_N
    start = window_start + tl.program_id(1) * split_len
    split_end = tl.minimum(start + split_len, kv_len)

    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    row_max = tl.full((BLOCK_M,), INITIAL_ROW_MAX, tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    # Phase 0 covers the blocks that every row reaches the end of, and needs no causal mask. Phase 1 covers the rest.
    for phase in tl.static_range(0 if SPLIT_MASKED_LOOP else 1, 2):
        end = split_end if phase == 1 else first_row_kv_len // BLOCK_N * BLOCK_N
        for n_offset in range(start, end, BLOCK_N):
            if page_table_ptr is None:
                kv_row = n_offset
            else:
                page = tl.load(page_table_ptr + n_offset // PAGE_SIZE).to(tl.int64)
                kv_row = page * NUM_KV_HEADS * PAGE_SIZE + n_offset % PAGE_SIZE
            positions = n_offset + offs_n
            kv_mask = ((positions < kv_len)[:, None] | (phase == 0)) & ((offs_d < HEAD_SIZE) | (BLOCK_D == HEAD_SIZE))
            k = tl.load(k_ptr + kv_row * K_STRIDE + (offs_n[:, None] * K_STRIDE + offs_d), mask=kv_mask, other=0.0)
            v = tl.load(v_ptr + kv_row * V_STRIDE + (offs_n[:, None] * V_STRIDE + offs_d), mask=kv_mask, other=0.0)
            v = upcast_values(v)
            qk = tl.dot(q, k.T, input_precision="ieee").to(tl.float32)
            if k_token_scale_ptr is not None:
                if page_table_ptr is None:
                    offs_scale = (kv_index + positions) * NUM_KV_HEADS + kv_head
                else:
                    offs_scale = kv_row + kv_head * PAGE_SIZE + offs_n
                scale_mask = (positions < kv_len) | (phase == 0)
                qk *= tl.load(k_token_scale_ptr + offs_scale, mask=scale_mask, other=0.0)[None, :]
                v_token_scale = tl.load(v_token_scale_ptr + offs_scale, mask=scale_mask, other=0.0)
            if WINDOW > 0:
                qk = tl.where(positions[None, :] >= (row_kv_len - WINDOW)[:, None], qk, NEG_INF)
            if phase == 1:
                qk = tl.where(positions[None, :] < row_kv_len[:, None], qk, NEG_INF)
            if beam_mask_ptr is not None:
                is_ancestor = tl.load(beam_mask_ptr + n_offset + offs_n)[None, :] >> tokens[:, None] & 1
                qk = tl.where(is_ancestor != 0, qk, NEG_INF)
            new_row_max = tl.maximum(row_max, tl.max(qk, 1) * qk_scale)
            p = tl.exp2(qk * qk_scale[:, None] - new_row_max[:, None])
            alpha = tl.exp2(row_max - new_row_max)
            scaled_p = p if k_token_scale_ptr is None else p * (v_token_scale * VALUE_SCALE_HEADROOM)[None, :]
            acc = tl.dot(scaled_p.to(v.dtype), v, acc * alpha[:, None], input_precision="ieee")
            row_sum = row_sum * alpha + tl.sum(p, 1)
            row_max = new_row_max
        start = end

    row_sum = tl.maximum(row_sum, MIN_ROW_SUM)
    acc *= 1 / (row_sum if k_token_scale_ptr is None else row_sum * VALUE_SCALE_HEADROOM)[:, None]
    if v_scale_ptr is not None:
        scale_cols = first_head * HEAD_SIZE + offs_d if HEADS_PER_PROGRAM == 1 else cols
        acc *= tl.load(v_scale_ptr + scale_cols, mask=offs_d < HEAD_SIZE)
    if split_out_ptr is None:
        out_ptrs = out_ptr + rows[:, None] * NUM_HEADS * HEAD_SIZE + cols
        tl.store(out_ptrs, quantize(acc, zero_point, out_ptr.dtype.element_ty), mask=q_mask)
    else:
        split_index = (rows * NUM_HEADS + heads) * tl.num_programs(1) + tl.program_id(1)
        tl.store(split_out_ptr + split_index[:, None] * HEAD_SIZE + offs_d, acc, mask=q_mask)
        tl.store(split_lse_ptr + split_index, row_max + tl.log2(row_sum), mask=tokens < query_len)


@triton.jit(do_not_specialize=["zero_point"])
def merge_splits_kernel(
    split_out_ptr: tl.tensor,
    split_lse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    zero_point: tl.tensor,
    NUM_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
) -> None:
    """Reduce the split-KV outputs of one head of one decode row. Grid: (num_spans, NUM_HEADS, num_beams)."""
    wait_for_previous_kernel()
    span_ptr = spans_ptr + tl.program_id(0) * SPAN_FIELDS
    beam = tl.program_id(2)
    offs_d = tl.arange(0, BLOCK_D)
    if beam < tl.load(span_ptr + 1):
        head_index = (tl.load(span_ptr) + beam) * NUM_HEADS + tl.program_id(1)
        split_index = head_index * NUM_SPLITS + tl.arange(0, NUM_SPLITS)
        lse = tl.load(split_lse_ptr + split_index)
        split_weight = tl.exp2(lse - tl.max(lse))
        split_out_ptrs = split_out_ptr + split_index[:, None] * HEAD_SIZE + offs_d[None, :]
        split_out = tl.load(split_out_ptrs, mask=offs_d[None, :] < HEAD_SIZE)
        out = tl.sum(split_out * split_weight[:, None], 0) / tl.sum(split_weight)
        out = quantize(out, zero_point, out_ptr.dtype.element_ty)
        tl.store(out_ptr + head_index * HEAD_SIZE + offs_d, out, mask=offs_d < HEAD_SIZE)
