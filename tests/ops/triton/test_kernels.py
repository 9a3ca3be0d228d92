"""Each Triton kernel against its reference implementation: on the GPU if there is one, else in the interpreter."""

import os
import re
import subprocess
import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from octavo.ops.dispatch import EXPERIMENTAL_KERNELS_VARIABLE
from octavo.ops.registry import get_dispatcher
from octavo.ops.triton.device import DeviceProperties
from tests.ops.triton.cases import CASES
from tests.ops.triton.cases.common import FP8, HAS_GPU

MAX_OFF_BY_ONE_FRACTION = 0.02  # of INT8 outputs
MAX_RELATIVE_ERROR = {FP8: 0.06, torch.bfloat16: 0.008, torch.float16: 0.002, torch.float32: 0.002}  # of each row


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype
    if actual.dtype == torch.int32 or actual.numel() == 0:
        assert torch.equal(actual, expected)
    elif actual.dtype == torch.int8:
        difference = (actual.int() - expected.int()).abs()
        assert difference.max() <= 1
        assert difference.float().mean() < MAX_OFF_BY_ONE_FRACTION
    else:
        error_norm = (actual.double() - expected.double()).norm(dim=-1)
        relative_error = error_norm / expected.double().norm(dim=-1).clamp(min=1e-20)
        assert relative_error.max() < MAX_RELATIVE_ERROR[actual.dtype]


@pytest.fixture(params=["native", "portable"] if HAS_GPU else ["native"])
def _kernel_configs(request, monkeypatch):
    """On a GPU, also run the configurations of GPUs without TMA."""
    if request.param == "portable":
        monkeypatch.setattr(DeviceProperties, "is_hopper_class", False)


@pytest.mark.usefixtures("_kernel_configs")
@pytest.mark.parametrize("case_name", CASES)
def test_kernel_matches_reference(case_name, monkeypatch):
    monkeypatch.setenv(EXPERIMENTAL_KERNELS_VARIABLE, "1")
    torch.manual_seed(0)
    call = CASES[case_name]()
    reference_arguments = tree_map_only(torch.Tensor, torch.clone, call.arguments)

    actual = [call.run_kernel(), *(call.arguments[name] for name in call.mutated)]

    reference_result = get_dispatcher(call.operator).reference(**reference_arguments)
    expected = [reference_result, *(reference_arguments[name] for name in call.mutated)]
    for actual_tensor, expected_tensor in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert_close(actual_tensor, expected_tensor)


@pytest.mark.skipif(HAS_GPU, reason="builds the inputs of every case, which are large on a GPU")
def test_only_experimental_cases_select_reference_by_default(monkeypatch):
    monkeypatch.delenv(EXPERIMENTAL_KERNELS_VARIABLE, raising=False)
    for case_name, build_call in CASES.items():
        call = build_call()
        dispatcher = get_dispatcher(call.operator)
        implementation = dispatcher.select_implementation("cuda", *call.get_positional_arguments())
        is_experimental = re.search("w4a16|window|token_scales|head_norm|sample_tokens", case_name) is not None
        assert (implementation is dispatcher.reference) == is_experimental, case_name


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU, reason="the kernels run on the GPU instead")
@pytest.mark.parametrize(
    ("capability", "case_pattern"),
    [("8.0", ""), ("9.0", ""), ("8.9", "attention.*head_size=256"), ("12.0", "attention.*head_size=256")],
)
def test_kernels_compile_and_fit_shared_memory(capability, case_pattern):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.ops.triton.compile_kernels", capability, case_pattern]
    subprocess.run(command, env=environment, check=True)
