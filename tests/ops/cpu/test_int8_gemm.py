"""Every INT8 GEMM is exact, on this CPU and with oneDNN restricted to AVX2."""

import gc
import os
import subprocess
import sys
import weakref

import pytest
import torch

from octavo.ops.cpu.avx2_gemm import compute_avx2_gemm
from octavo.ops.cpu.int8_gemm import has_avx2
from tests.ops.cpu import check_int8_gemm

requires_avx2 = pytest.mark.skipif(not has_avx2(), reason="the CPU has no AVX2")


@pytest.mark.parametrize(("m", "k", "n"), check_int8_gemm.SHAPES)
def test_gemms_match_int64(m, k, n):
    check_int8_gemm.assert_gemms_are_exact(m, k, n)


@requires_avx2
@pytest.mark.slow
def test_gemms_match_int64_when_onednn_is_restricted_to_avx2():
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-m", check_int8_gemm.__name__], env=environment, check=True)


@requires_avx2
def test_prepacked_weight_is_refreshed_after_mutation():
    x_q = torch.ones(3, 32, dtype=torch.int8)
    weight = torch.ones(8, 32, dtype=torch.int8)
    assert (compute_avx2_gemm(x_q, weight) == 32).all()
    weight.mul_(100)
    assert (compute_avx2_gemm(x_q, weight) == 3200).all()


@requires_avx2
def test_prepacked_weight_cache_does_not_keep_weight_alive():
    weight = torch.ones(8, 32, dtype=torch.int8)
    compute_avx2_gemm(torch.ones(3, 32, dtype=torch.int8), weight)
    weight_reference = weakref.ref(weight)
    del weight
    gc.collect()
    assert weight_reference() is None
