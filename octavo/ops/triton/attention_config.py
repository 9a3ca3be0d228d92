"""Attention kernel configurations, measured on an H100 and reduced to fit the shared memory of smaller GPUs."""

import os
from typing import NamedTuple

import triton

from octavo.ops.step import MAX_SPAN_TOKENS
from octavo.ops.triton.device import DeviceProperties

MAX_NUM_SPLITS = 16
MIN_BLOCK_M = 16  # of an MMA instruction
DECODE_PROGRAMS_PER_SM = 2
BATCH_INVARIANT_VARIABLE = "OCTAVO_BATCH_INVARIANT"


class AttentionShape(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_size: int
    kv_itemsize: int

    @property
    def queries_per_kv_head(self) -> int:
        return self.num_heads // self.num_kv_heads


class AttentionConfig(NamedTuple):
    heads_per_program: int
    block_m: int
    block_n: int
    num_stages: int
    split_masked_loop: bool  # process the key blocks that need no mask in a separate loop
    num_splits: int = 1  # programs that share a span's keys (split-KV)
    num_warps: int = 4


def _fit_kv_blocks(shape: AttentionShape, properties: DeviceProperties, num_stages: int) -> tuple[int, int]:
    """Return BLOCK_N and the stage count, reduced from (64, `num_stages`) to fit in shared memory."""
    head_bytes = shape.head_size * shape.kv_itemsize
    if head_bytes <= (256 if properties.is_hopper_class else 128):
        return 64, num_stages
    if shape.kv_itemsize < 4:
        return 32, 2
    if head_bytes <= 512 or properties.is_hopper_class:
        return 32, 1
    return 16, 1


def select_prefill_config(shape: AttentionShape, properties: DeviceProperties) -> AttentionConfig:
    shares_kv_blocks = shape.queries_per_kv_head % 2 == 0 and shape.head_size <= 128 and shape.kv_itemsize == 1
    heads_per_program = 2 if shares_kv_blocks else 1
    block_n, num_stages = _fit_kv_blocks(shape, properties, num_stages=3 if shape.head_size <= 64 else 2)
    return AttentionConfig(
        heads_per_program=heads_per_program,
        block_m=heads_per_program * MAX_SPAN_TOKENS,
        block_n=block_n,
        num_stages=num_stages,
        split_masked_loop=True,
    )


def select_decode_config(
    shape: AttentionShape, properties: DeviceProperties, *, num_spans: int, num_beams: int
) -> AttentionConfig:
    """Return a configuration that splits the keys if `num_spans` alone would leave SMs idle."""
    group_fits_tile = shape.queries_per_kv_head * num_beams <= MAX_SPAN_TOKENS
    heads_per_program = shape.queries_per_kv_head if group_fits_tile else 1
    splits_to_fill_gpu = DECODE_PROGRAMS_PER_SM * properties.num_sms // (num_spans * shape.num_kv_heads)
    block_n, num_stages = _fit_kv_blocks(shape, properties, num_stages=5)
    if os.environ.get(BATCH_INVARIANT_VARIABLE) == "1":
        # Prefill's MMA layout and key blocks, with no split-KV, give every row prefill's order of summation.
        return AttentionConfig(
            heads_per_program=heads_per_program,
            block_m=MAX_SPAN_TOKENS,
            block_n=block_n,
            num_stages=min(num_stages, 3),
            split_masked_loop=False,
        )
    return AttentionConfig(
        heads_per_program=heads_per_program,
        block_m=max(MIN_BLOCK_M, triton.next_power_of_2(heads_per_program * num_beams)),
        block_n=block_n,
        num_stages=num_stages,
        split_masked_loop=False,
        num_splits=min(triton.next_power_of_2(max(splits_to_fill_gpu, 1)), MAX_NUM_SPLITS),
    )
