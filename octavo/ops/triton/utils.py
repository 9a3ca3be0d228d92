"""Device functions shared by the kernels: dependent launch, quantization and activations."""

import math

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from octavo.ops import element_types

IS_INTERPRETER = tl.constexpr(triton.knobs.runtime.interpret)  # the interpreter cannot run inline assembly
LOG2_E = tl.constexpr(math.log2(math.e))
NEG_INF = tl.constexpr(float("-inf"))
MIN_AMAX = tl.constexpr(element_types.MIN_AMAX)
INT8_MIN = tl.constexpr(-128.0)
INT8_MAX = tl.constexpr(127.0)
E4M3_MAX = tl.constexpr(448.0)
# Adding this to a small float32 rounds it half to even, and leaves the integer in the low mantissa bits.
ROUNDING_BIAS = tl.constexpr(1.5 * 2**23)
# Converts two float32 values to INT8, rounding half to even and saturating. ptxas emits one instruction for it.
FLOAT32X2_TO_INT8X2_ASM = tl.constexpr("""{
    .reg .s32 low, high, packed;
    cvt.rni.s32.f32 low, $1;
    cvt.rni.s32.f32 high, $2;
    cvt.pack.sat.s8.s32.b32 packed, high, low, 0;
    cvt.u16.u32 $0, packed;
}""")


@triton.jit
def wait_for_previous_kernel() -> None:
    """Block until the previous kernel's writes are visible.

    With programmatic dependent launch (PDL) a kernel starts early, so before this call it may only read constants.
    """
    if not IS_INTERPRETER and cuda_capability_geq(9):
        gdc_wait()


@triton.jit
def launch_next_kernel() -> None:
    """Let the next kernel start, once every program of this one has made this call or exited."""
    if not IS_INTERPRETER and cuda_capability_geq(9):
        gdc_launch_dependents()


@triton.jit
def quantize(x: tl.tensor, zero_point: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 `x` to `dtype`, saturating for 8-bit types. `zero_point` applies to INT8 only."""
    if dtype == tl.int8 and not IS_INTERPRETER:
        x = tl.inline_asm_elementwise(
            FLOAT32X2_TO_INT8X2_ASM, "=h,f,f", [x + zero_point], dtype=tl.int8, is_pure=True, pack=2
        )
    elif dtype == tl.int8:
        clamped = tl.clamp(x, -zero_point + INT8_MIN, -zero_point + INT8_MAX)
        x = (clamped + (zero_point + ROUNDING_BIAS)).to(tl.int32, bitcast=True)
    elif dtype == tl.float8e4nv:
        x = tl.clamp(x, -E4M3_MAX, E4M3_MAX)
    return x.to(dtype)


@triton.jit
def compute_scale(amax: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return the symmetric scale that maps `amax` to the maximum of `dtype` (INT8 or E4M3)."""
    return tl.maximum(amax, MIN_AMAX) / (INT8_MAX if dtype == tl.int8 else E4M3_MAX)


@triton.jit
def compute_tanh(x: tl.tensor) -> tl.tensor:
    if IS_INTERPRETER:
        y = 2 * tl.sigmoid(2 * x) - 1
    else:
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], dtype=tl.float32, is_pure=True, pack=1)
    return y


@triton.jit
def apply_activation(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Apply "gelu", "gelu_tanh" or "silu" as `x / 2 * (1 + tanh(polynomial(x)))`: one special-function instruction."""
    if ACTIVATION == "gelu":
        # A fit within 3e-5 of the erf form. Clamping x**2 keeps the polynomial monotonic.
        x_squared = tl.minimum(x * x, 50.0)
        polynomial = x * (0.797508 + x_squared * (0.03700565 - 0.000351517 * x_squared))
    elif ACTIVATION == "gelu_tanh":
        polynomial = x * (0.79788456 + 0.03567741 * x * x)
    else:
        polynomial = 0.5 * x
    return x * (0.5 + 0.5 * compute_tanh(polynomial))
