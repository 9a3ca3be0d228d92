"""Kernel selection, fake implementations, and the released operator schemas."""

import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from octavo import ops
from octavo.ops.reference.loss import logit_gradients
from octavo.ops.registry import define_kernel_function, get_dispatcher, register_kernel
from tests.ops.attention_cases import create_paged_arguments

RELEASED_SCHEMAS = (Path(__file__).parent / "released_schemas.txt").read_text().splitlines()


@pytest.fixture
def operator():
    @define_kernel_function
    def get_implementation_name(x, block=0, *, mode="fast"):
        return "reference"

    return get_implementation_name


def test_call_runs_highest_priority_kernel_that_accepts_it(operator):
    def is_fast_mode(mode, **_):
        return mode == "fast"

    def has_whole_blocks(x, block, **_):
        return block > 0 and len(x) % block == 0

    register_kernel(operator, "cpu", can_implement=is_fast_mode)(lambda *args, **kwargs: "general")
    register_kernel(operator, "cpu", can_implement=has_whole_blocks, priority=1)(lambda *args, **kwargs: "blocked")
    x = torch.zeros(8)
    assert operator(x) == "general"
    assert operator(x, mode="fast") == "general"
    assert operator(x, 4) == "blocked"
    assert operator(x, block=4) == "blocked"
    assert operator(x, 3) == "general"
    assert operator(x, 3, mode="exact") == "reference"
    assert operator(x.to("meta")) == "reference"


def test_kernel_without_trailing_parameter_is_skipped_for_calls_that_set_it(operator):
    register_kernel(operator, "cpu")(lambda x: "kernel")
    assert operator(torch.zeros(8)) == "kernel"
    assert operator(torch.zeros(8), 4) == "reference"


def test_duplicate_priority_raises_value_error(operator):
    register_kernel(operator, "cpu")(lambda x: "first")
    with pytest.raises(ValueError, match="already has a cpu kernel with priority 0"):
        register_kernel(operator, "cpu")(lambda x: "second")


def test_cuda_kernel_runs_on_device_of_first_argument(operator, monkeypatch):
    current_indices = [0]

    @contextmanager
    def set_current_device(index):
        current_indices.append(index)
        yield
        current_indices.pop()

    monkeypatch.setattr(torch.cuda, "device", set_current_device)
    monkeypatch.setattr("octavo.ops.dispatch._load_backend", lambda device_type: None)
    register_kernel(operator, "cuda")(lambda x: current_indices[-1])
    assert operator(SimpleNamespace(device=torch.device("cuda", 1))) == 1
    assert current_indices == [0]


@pytest.mark.slow
def test_import_does_not_load_gpu_kernels():
    command = [sys.executable, "-X", "importtime", "-m", "octavo.ops.loss"]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "octavo.ops.dispatch" in import_log
    assert "octavo.ops.triton" not in import_log


def split_keyword_only(schema):
    """Return `schema` without its keyword-only arguments, and the default value of each of those."""
    positional_schema = torch._C.parse_schema(re.sub(r", \*, [^)]*", "", str(schema)))
    return positional_schema, {item.name: item.default_value for item in schema.arguments if item.kwarg_only}


@pytest.mark.parametrize("schema_text", RELEASED_SCHEMAS, ids=lambda text: text.partition("(")[0])
def test_schema_is_backward_compatible_with_release(schema_text):
    released_schema = torch._C.parse_schema(schema_text)
    operator = getattr(torch.ops.octavo, released_schema.name.removeprefix("octavo::")).default
    # torch's check compares keyword-only arguments by index too, but calls and `.pt2` files match them by name.
    positional_schema, keyword_arguments = split_keyword_only(operator._schema)
    released_positional_schema, released_keyword_arguments = split_keyword_only(released_schema)
    assert positional_schema.is_backward_compatible_with(released_positional_schema)
    assert keyword_arguments == released_keyword_arguments


def list_operator_calls():
    x = torch.ones(3, 256)
    x_q = x.to(torch.int8)
    weight = torch.ones(8, 256, dtype=torch.int8)
    linear = {"codes": x_q, "row_scale": None, "weight": weight, "column_scale": torch.ones(8), "bias": None}
    int4_linear = {"x": x, "weight": weight[:, :128].byte(), "scales": torch.ones(8, 2), "group_size": 128}
    int4_linear |= {"zero_points": None, "bias": None}
    rows = {"x": x, "multiplier": None, "hadamard": 0, "zero_point": 0, "dtype": torch.int8}
    attention = {"query": x, "key": x, "value": x, "spans": torch.tensor([[0, 3, 3, 0]]), "head_size": 64}
    rope_store = {
        "query": x,
        "key": x,
        "value": x,
        "angles": torch.ones(3, 2, 32),
        "interleaved": False,
        "layer": torch.zeros(2, 1, 4, 64, 64, dtype=torch.int8),
        "slots": torch.arange(3),
        "query_multiplier": None,
        "key_multiplier": None,
        "value_multiplier": None,
    }
    return [
        (ops.matmul, {"codes": x_q, "weight": weight}),
        (ops.matmul, {"codes": x, "weight": weight}),
        (ops.linear, linear | {"dtype": torch.bfloat16}),
        (ops.linear, linear | {"dtype": torch.int8, "activation": "silu", "gated": True}),
        (ops.linear_w4a16, int4_linear),
        (ops.linear_w4a16, int4_linear | {"x": x.bfloat16(), "activation": "silu", "gated": True}),
        (ops.quantize_rows, rows | {"dynamic": False}),
        (ops.quantize_rows, rows | {"dynamic": True, "block": 96, "centered": True}),
        (ops.attention, attention | {"causal": True}),
        (ops.attention, attention | {"causal": False, "dtype": torch.int8}),
        (ops.paged_attention, create_paged_arguments(torch.int8)),
        (ops.rope_store, rope_store | {"dynamic": False}),
        (ops.rope_store, rope_store | {"dynamic": True}),
        (logit_gradients, {"logits": x.bfloat16(), "target": torch.arange(3), "scale": torch.ones(3)}),
    ]


@pytest.mark.parametrize(("kernel_operator", "arguments"), list_operator_calls())
def test_fake_matches_shapes_and_dtypes_of_reference(kernel_operator, arguments):
    meta_arguments = {name: value.to("meta") if torch.is_tensor(value) else value for name, value in arguments.items()}
    expected = get_dispatcher(kernel_operator).reference(**arguments)
    actual = kernel_operator(**meta_arguments)
    if torch.is_tensor(expected):
        expected = [expected]
        actual = [actual]
    assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in expected]
