"""`ops.attention` and `ops.paged_attention`: launchers of the flash attention kernel."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

from octavo import ops
from octavo.ops.dispatch import are_experimental_kernels_enabled
from octavo.ops.reference.masks import limit_to_window
from octavo.ops.registry import register_kernel
from octavo.ops.triton.attention_config import (
    AttentionConfig,
    AttentionShape,
    select_decode_config,
    select_prefill_config,
)
from octavo.ops.triton.device import get_device_properties
from octavo.ops.triton.flash_attention import flash_attention_kernel, merge_splits_kernel

MIN_BLOCK_D = 32  # the K dimension of an 8-bit MMA instruction


@dataclass(frozen=True)
class _AttentionCall:
    """The arguments that the prefill and decode launches of one operator call share."""

    query: Tensor
    key: Tensor  # packed [num_tokens, width], or [num_pages, num_kv_heads, page_size, head_size] with a page table
    value: Tensor
    out: Tensor
    shape: AttentionShape
    is_causal: bool
    query_scale: Tensor | None
    value_scale: Tensor | None
    zero_point: int
    key_token_scale: Tensor | None
    value_token_scale: Tensor | None
    page_table: Tensor | None = None

    def launch(
        self,
        config: AttentionConfig,
        spans: Tensor,
        *,
        window: int,
        beam_mask: Tensor | None = None,
        num_beams: int = 1,
    ) -> None:
        """Write the rows of `out` that `spans` ([num_spans, 4]) cover."""
        num_spans = spans.shape[0]
        num_heads = self.shape.num_heads
        head_size = self.shape.head_size
        block_d = max(MIN_BLOCK_D, triton.next_power_of_2(head_size))
        use_pdl = get_device_properties(self.query.device).is_hopper_class
        has_per_token_query_scale = self.query_scale is not None and self.query_scale.shape[0] > 1
        split_lse = None
        split_out = None
        if config.num_splits > 1:  # decode rows come first in a step, so their indices are below num_spans * num_beams
            split_lse = self.out.new_empty(num_spans * num_beams, num_heads, config.num_splits, dtype=torch.float32)
            split_out = split_lse.new_empty(*split_lse.shape, head_size)
        flash_attention_kernel[(num_spans * num_heads // config.heads_per_program, config.num_splits)](
            q_ptr=self.query,
            k_ptr=self.key,
            v_ptr=self.value,
            out_ptr=self.out,
            q_scale_ptr=self.query_scale,
            v_scale_ptr=self.value_scale,
            k_token_scale_ptr=self.key_token_scale,
            v_token_scale_ptr=self.value_token_scale,
            spans_ptr=spans,
            page_table_ptr=self.page_table,
            beam_mask_ptr=beam_mask,
            split_out_ptr=split_out,
            split_lse_ptr=split_lse,
            zero_point=self.zero_point,
            page_table_stride=0 if self.page_table is None else self.page_table.stride(0),
            beam_mask_stride=0 if beam_mask is None else beam_mask.stride(0),
            Q_STRIDE=self.query.stride(0),
            K_STRIDE=self.key.stride(-2),
            V_STRIDE=self.value.stride(-2),
            Q_SCALE_STRIDE=num_heads if has_per_token_query_scale else 0,
            NUM_HEADS=num_heads,
            NUM_KV_HEADS=self.shape.num_kv_heads,
            HEAD_SIZE=head_size,
            PAGE_SIZE=0 if self.page_table is None else self.key.shape[2],
            IS_CAUSAL=self.is_causal,
            WINDOW=window,
            HEADS_PER_PROGRAM=config.heads_per_program,
            BLOCK_M=config.block_m,
            BLOCK_N=config.block_n,
            BLOCK_D=block_d,
            SPLIT_MASKED_LOOP=config.split_masked_loop,
            num_warps=config.num_warps,
            num_stages=config.num_stages,
            launch_pdl=use_pdl,
        )
        if config.num_splits > 1:
            merge_splits_kernel[(num_spans, num_heads, num_beams)](
                split_out_ptr=split_out,
                split_lse_ptr=split_lse,
                out_ptr=self.out,
                spans_ptr=spans,
                zero_point=self.zero_point,
                NUM_HEADS=num_heads,
                HEAD_SIZE=head_size,
                BLOCK_D=block_d,
                NUM_SPLITS=config.num_splits,
                launch_pdl=use_pdl,
            )


def _limit_beams_to_window(beam_mask: Tensor, decode_spans: Tensor, num_beams: int, window: int) -> Tensor:
    """Keep each beam's last `window` keys in `beam_mask`. Beams interleave, so these are not a range of positions."""
    num_rows, max_kv_len = beam_mask.shape
    _, _, kv_lens, rows = decode_spans.long().unbind(1)
    row_kv_lens = kv_lens.new_zeros(num_rows).scatter_reduce_(0, rows, kv_lens, "amax")
    is_cached = torch.arange(max_kv_len, device=beam_mask.device) < row_kv_lens[:, None]
    beams = torch.arange(num_beams, dtype=torch.int32, device=beam_mask.device)[:, None, None]
    is_ancestor = ((beam_mask >> beams) & 1).bool() & is_cached
    return (limit_to_window(is_ancestor, window).int() << beams).sum(0, dtype=torch.int32)


def _can_implement(
    probabilities: str, window: int, key_token_scale: Tensor | None = None, scale_cache: Tensor | None = None, **_: Any
) -> bool:
    """Reject quantized probabilities, and a window or per-token KV scales unless experimental kernels are on."""
    is_experimental = window > 0 or key_token_scale is not None or scale_cache is not None
    return probabilities == "float" and (not is_experimental or are_experimental_kernels_enabled())


@register_kernel(ops.attention, "cuda", can_implement=_can_implement)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Tensor,
    head_size: int,
    causal: bool,
    query_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    dtype: torch.dtype | None = None,
    zero_point: int = 0,
    window: int = 0,
    key_token_scale: Tensor | None = None,
    value_token_scale: Tensor | None = None,
    *,
    probabilities: str = "float",
) -> Tensor:
    """See `ops.attention` for the arguments."""
    shape = AttentionShape(
        num_heads=query.shape[1] // head_size,
        num_kv_heads=key.shape[1] // head_size,
        head_size=head_size,
        kv_itemsize=key.itemsize,
    )
    call = _AttentionCall(
        query=query,
        key=key,
        value=value,
        out=query.new_empty(query.shape, dtype=dtype),
        shape=shape,
        is_causal=causal,
        query_scale=query_scale,
        value_scale=value_scale,
        zero_point=zero_point,
        key_token_scale=None if key_token_scale is None else key_token_scale.contiguous(),
        value_token_scale=None if value_token_scale is None else value_token_scale.contiguous(),
    )
    call.launch(
        select_prefill_config(shape, get_device_properties(query.device)), spans, window=window if causal else 0
    )
    return call.out


@register_kernel(ops.paged_attention, "cuda", can_implement=_can_implement)
def paged_attention(
    query: Tensor,
    kv_cache: Tensor,
    prefill_spans: Tensor,
    decode_spans: Tensor,
    page_table: Tensor,
    beam_mask: Tensor | None,
    num_beams: int,
    query_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    dtype: torch.dtype | None = None,
    zero_point: int = 0,
    window: int = 0,
    scale_cache: Tensor | None = None,
    *,
    probabilities: str = "float",
) -> Tensor:
    """See `ops.paged_attention` for the arguments."""
    _, _, num_kv_heads, page_size, head_size = kv_cache.shape
    properties = get_device_properties(query.device)
    shape = AttentionShape(
        num_heads=query.shape[1] // head_size,
        num_kv_heads=num_kv_heads,
        head_size=head_size,
        kv_itemsize=kv_cache.itemsize,
    )
    call = _AttentionCall(
        query=query,
        key=kv_cache[0],
        value=kv_cache[1],
        out=query.new_empty(query.shape, dtype=dtype),
        shape=shape,
        is_causal=True,
        query_scale=query_scale,
        value_scale=value_scale,
        zero_point=zero_point,
        key_token_scale=None if scale_cache is None else scale_cache[0],
        value_token_scale=None if scale_cache is None else scale_cache[1],
        page_table=page_table,
    )
    if window >= page_table.shape[1] * page_size:  # no sequence can exceed it
        window = 0
    if len(prefill_spans) > 0:
        call.launch(select_prefill_config(shape, properties), prefill_spans, window=window)
    if len(decode_spans) > 0:
        config = select_decode_config(shape, properties, num_spans=len(decode_spans), num_beams=num_beams)
        if beam_mask is None or num_beams == 1:
            call.launch(config, decode_spans, window=window)
        else:
            if window > 0:
                beam_mask = _limit_beams_to_window(beam_mask, decode_spans, num_beams, window)
            call.launch(config, decode_spans, window=0, beam_mask=beam_mask, num_beams=num_beams)
    return call.out
