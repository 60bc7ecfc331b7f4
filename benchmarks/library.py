"""A small kernel library with two habits of aiter's: the grid's size is a constexpr, and constexprs name the kernel."""

import triton
import triton.language as tl
from example_gemm import product, store_tile


def _symbol(kernel):
    return "gemm_" + "_".join(f"{name}_{value}" for name, value in kernel.constants.items())


@triton.jit(repr=_symbol)
def gemm_kernel(x, w, out, M, N, K, GRID_MN: tl.constexpr, SPREAD: tl.constexpr, BLOCK: tl.constexpr):
    tile = tl.program_id(0)
    if SPREAD:  # Over eight dies. Only this reads GRID_MN.
        tile = (tile % 8) * (GRID_MN // 8) + tl.minimum(tile % 8, GRID_MN % 8) + tile // 8
    rows = tile // tl.cdiv(N, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    columns = tile % tl.cdiv(N, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    store_tile(out, product(x, w, rows, columns, M, N, K, 64, tl.float32), rows, columns, M, N)


def gemm(x, w, spread):
    (M, K), N = x.shape, w.shape[0]
    out, tiles = x.new_empty((M, N)), triton.cdiv(M, 64) * triton.cdiv(N, 64)
    gemm_kernel[(tiles,)](x, w, out, M, N, K, tiles, spread, 64)
    return out
