"""The fixed-point CPU kernel of INT8 paged attention against the float64 reference implementation."""

import pytest
import torch

from octavo import ops
from octavo.ops.cpu.int8_attention import attend_decode_batch, attend_encoder_sequence
from octavo.ops.cpu.paged_attention import compute_int8_paged_attention
from octavo.ops.registry import REFERENCE_IMPLEMENTATIONS, get_dispatcher
from tests.ops.attention_cases import CACHE_OPTIONS, create_paged_arguments

compute_reference = REFERENCE_IMPLEMENTATIONS[ops.paged_attention]


@pytest.fixture(params=[False, True], ids=["avx2", "vnni"], autouse=True)
def select_instruction_set(request, monkeypatch):
    """Run both variants of the attention code on any CPU. The GEMMs beneath them remain this CPU's."""
    for module in ("int8_attention", "paged_attention"):
        monkeypatch.setattr(f"octavo.ops.cpu.{module}.has_vnni", lambda: request.param)


@pytest.mark.parametrize("per_token_scale", [False, True])
@pytest.mark.parametrize(("beams", "page_size"), [(1, 64), (3, 64), (1, 320)])
def test_kernel_matches_reference(beams, page_size, per_token_scale):
    arguments = create_paged_arguments(torch.int8, beams=beams, page_size=page_size, per_token_scale=per_token_scale)
    assert get_dispatcher(ops.paged_attention).select_implementation("cpu", **arguments) is compute_int8_paged_attention
    torch.testing.assert_close(ops.paged_attention(**arguments), compute_reference(**arguments), atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", CACHE_OPTIONS, ids=str)
@pytest.mark.parametrize(("beams", "page_size"), [(1, 64), (3, 320)])
def test_kernel_with_window_or_token_scales_matches_reference(beams, page_size, options):
    arguments = create_paged_arguments(torch.int8, beams=beams, page_size=page_size, **options)
    actual = compute_int8_paged_attention(**arguments)
    assert torch.equal(ops.paged_attention(**arguments), actual)
    torch.testing.assert_close(actual, compute_reference(**arguments), atol=1e-4, rtol=0)


def test_quantized_output_is_within_one_lsb_of_reference():
    arguments = create_paged_arguments(torch.int8) | {"dtype": torch.int8, "zero_point": -7}
    arguments["value_scale"] *= 40
    difference = ops.paged_attention(**arguments).int() - compute_reference(**arguments)
    assert difference.abs().max() <= 1
    assert difference.count_nonzero() < 0.002 * difference.numel()


@pytest.mark.parametrize("page_size", [64, 320])
@pytest.mark.parametrize("options", [{}, *CACHE_OPTIONS], ids=str)
def test_batched_decode_is_bit_identical_to_per_sequence_decode(options, page_size):
    arguments = create_paged_arguments(torch.int8, page_size=page_size, **options)
    batched_output = compute_int8_paged_attention(**arguments, decode_function=attend_decode_batch)
    assert torch.equal(batched_output, ops.paged_attention(**arguments))


@pytest.mark.parametrize("options", [{}, *CACHE_OPTIONS], ids=str)
def test_output_is_independent_of_prefill_chunking(options):
    arguments = create_paged_arguments(torch.int8, **options)
    chunks = []
    for query_start, query_len, kv_len, page_table_row in arguments["spans"].tolist():
        for start in range(0, query_len, 37):
            end = min(start + 37, query_len)
            chunks.append([query_start + start, end - start, kv_len - query_len + end, page_table_row])
    chunked_output = ops.paged_attention(**arguments | {"spans": torch.tensor(chunks)})
    assert torch.equal(chunked_output, ops.paged_attention(**arguments))


@pytest.mark.parametrize(
    ("dtype", "probabilities"), [(torch.float32, "float"), (torch.float8_e4m3fn, "float"), (torch.int8, "int8")]
)
def test_unsupported_arguments_run_reference(dtype, probabilities):
    arguments = create_paged_arguments(dtype) | {"probabilities": probabilities}
    assert torch.equal(ops.paged_attention(**arguments), compute_reference(**arguments))


@pytest.mark.parametrize("has_token_scales", [False, True])
def test_encoder_attention_matches_reference(has_token_scales):
    torch.manual_seed(0)
    seq_len = 63
    head_size = 16
    query, key, value = (40 * torch.randn(3, seq_len, 2 * head_size)).clamp(-128, 127).to(torch.int8)
    query_scale = 2e-3 * torch.rand(seq_len, 2)
    spans = torch.tensor([[0, seq_len, seq_len, 0]])
    token_scales = torch.rand(2, 2, seq_len) if has_token_scales else None
    options = {"key_token_scale": token_scales[0].T, "value_token_scale": token_scales[1].T} if has_token_scales else {}
    expected = ops.attention(query, key, value, spans, head_size, False, query_scale, dtype=torch.float32, **options)
    actual = attend_encoder_sequence(query, query_scale * head_size**-0.5, key, value, token_scales)
    torch.testing.assert_close(actual, expected, atol=0.05, rtol=0)  # in LSBs of the value
