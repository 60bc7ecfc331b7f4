"""The benchmarks' small kernel. Their GEMM is the example's."""

import triton
import triton.language as tl


@triton.jit
def axpy(x, y, n, A: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, A * tl.load(x + at, mask=at < n) + tl.load(y + at, mask=at < n), mask=at < n)
