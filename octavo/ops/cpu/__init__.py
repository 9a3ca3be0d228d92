"""CPU kernels, and forms of the operators that Inductor compiles well. Importing this package registers the kernels."""

from octavo.ops.cpu import int4_gemm, int8_gemm, paged_attention  # noqa: F401
