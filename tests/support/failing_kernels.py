"""Small Triton kernels that fail to compile in some configs, or compile to something unusable.

Several of those configs kill the compiling process, so compile them only in a build's workers.
"""

import triton
import triton.language as tl
from triton.language import core


@core.extern
def _call(symbol, args, dtype, _semantic=None):
    """Call an LLVM intrinsic or device-library function by name."""
    args = list(args)
    overloads = {tuple(arg.dtype for arg in args): (symbol.value, getattr(dtype, "value", dtype))}
    return core.extern_elementwise("", "", args, overloads, is_pure=False, _semantic=_semantic)


@triton.jit
def read_clock(out_ptr):
    """Store s_memtime, which gfx1250 lacks: LLVM aborts in instruction selection."""
    tl.store(out_ptr, _call("llvm.amdgcn.s.memtime", (), tl.int64))


@triton.jit
def call_symbol(x_ptr, SYMBOL: tl.constexpr):
    """Apply a unary function by name; nothing checks that it exists on the target."""
    ptrs = x_ptr + tl.arange(0, 256)
    x = tl.load(ptrs)
    tl.store(ptrs, _call(SYMBOL, (x,), x.dtype))


@triton.jit
def inline_asm(x_ptr, ASM: tl.constexpr, CONSTRAINTS: tl.constexpr):
    """Pass each element through inline assembly that suits only some targets."""
    ptrs = x_ptr + tl.arange(0, 256)
    y = tl.inline_asm_elementwise(ASM, CONSTRAINTS, [tl.load(ptrs)], tl.float32, True, 1)
    tl.store(ptrs, y)


@triton.jit
def square_repeatedly(x_ptr, STEPS: tl.constexpr):
    """Unroll a dependent chain: a long one crashes the compiler, a huge one exhausts memory."""
    ptrs = x_ptr + tl.arange(0, 64)
    x = tl.load(ptrs)
    for _ in tl.range(0, STEPS, loop_unroll_factor=STEPS):
        x = x * x
    tl.store(ptrs, x)


@triton.jit
def double(x_ptr, BLOCK: tl.constexpr):
    """Double a block whose size must be a power of two and at least 64."""
    tl.static_assert(BLOCK >= 64, "BLOCK must be at least 64")
    ptrs = x_ptr + tl.arange(0, BLOCK)
    tl.store(ptrs, tl.load(ptrs) * 2)


@triton.jit
def to_fp8(x_ptr, out_ptr, ROUNDING: tl.constexpr):
    """Narrow to fp8; the front end accepts "rtz" but the MLIR lowering does not."""
    offsets = tl.arange(0, 256)
    x = tl.load(x_ptr + offsets)
    tl.store(out_ptr + offsets, x.to(tl.float8e4nv, fp_downcast_rounding=ROUNDING))


@triton.jit
def matmul(a_ptr, b_ptr, c_ptr, tiles, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr):
    """Accumulate one square tile; deep pipelines overflow LDS and wide tiles spill."""
    i = tl.arange(0, BLOCK)
    k = tl.arange(0, BLOCK_K)
    acc = tl.zeros((BLOCK, BLOCK), tl.float32)
    for tile in range(tiles):
        base = tile * BLOCK * BLOCK_K
        a = tl.load(a_ptr + base + i[:, None] * BLOCK_K + k[None, :])
        b = tl.load(b_ptr + base + k[:, None] * BLOCK + i[None, :])
        acc = tl.dot(a, b, acc)
    tl.store(c_ptr + i[:, None] * BLOCK + i[None, :], acc)


@triton.jit
def lookup(x_ptr, index_ptr, TABLE: tl.constexpr):
    """Gather from a table that is staged whole in LDS, whatever its size."""
    offsets = tl.arange(0, 1024)
    table = tl.load(x_ptr + tl.arange(0, TABLE))
    tl.store(x_ptr + offsets, tl.gather(table, tl.load(index_ptr + offsets), 0))


@triton.jit
def running_product(x_ptr, ROWS: tl.constexpr):
    """Unroll over rows with static_range, so that many rows take over a minute to compile."""
    ptrs = x_ptr + tl.arange(0, 1024)
    acc = tl.load(ptrs)
    for row in tl.static_range(1, ROWS):
        acc *= tl.load(ptrs + row * 1024)
        tl.store(ptrs + row * 1024, acc)
