"""Matrix products in the layout of a linear layer: out[M, N] = x[M, K] @ w[N, K].T, all contiguous."""

import triton
import triton.language as tl


@triton.jit
def tile_of(M, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, GROUP_M: tl.constexpr):
    """This program's rows and columns. Programs go down a band of GROUP_M tiles first, to share w in L2."""
    per_band = GROUP_M * tl.cdiv(N, BLOCK_N)
    top = tl.program_id(0) // per_band * GROUP_M
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - top, GROUP_M)
    place = tl.program_id(0) % per_band
    rows = (top + place % height) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = place // height * BLOCK_N + tl.arange(0, BLOCK_N)
    return rows, columns


@triton.jit
def product(x, w, rows, columns, M, N, K, BLOCK_K: tl.constexpr, SUM: tl.constexpr):
    depth = tl.arange(0, BLOCK_K)
    left = x + (rows % M)[:, None] * K + depth[None, :]
    right = w + (columns % N)[None, :] * K + depth[:, None]
    total = tl.zeros((rows.shape[0], columns.shape[0]), SUM)
    for start in range(0, K, BLOCK_K):
        a = tl.load(left + start, mask=depth[None, :] < K - start, other=0)
        b = tl.load(right + start, mask=depth[:, None] < K - start, other=0)
        total = tl.dot(a, b, total, out_dtype=SUM)
    return total


@triton.jit
def store_tile(out, tile, rows, columns, M, N):
    inside = (rows[:, None] < M) & (columns[None, :] < N)
    tl.store(out + rows[:, None] * N + columns[None, :], tile.to(out.dtype.element_ty), mask=inside)


@triton.jit
def gemm_kernel(
    x, w, out, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr = 8
):
    rows, columns = tile_of(M, N, BLOCK_M, BLOCK_N, GROUP_M)
    store_tile(out, product(x, w, rows, columns, M, N, K, BLOCK_K, tl.float32), rows, columns, M, N)


@triton.jit
def scaled_gemm_kernel(
    x, w, x_scale, w_scale, out, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
):
    """int8 operands, with a scale for each row of x and for each row of w."""
    rows, columns = tile_of(M, N, BLOCK_M, BLOCK_N, 8)
    total = product(x, w, rows, columns, M, N, K, BLOCK_K, tl.int32).to(tl.float32)
    scales = tl.load(x_scale + rows % M)[:, None] * tl.load(w_scale + columns % N)[None, :]
    store_tile(out, total * scales, rows, columns, M, N)


def tile_for(M):
    """A short tile for decoding, and a tall one for prefill."""
    return {"BLOCK_M": 16, "BLOCK_N": 64} if M <= 32 else {"BLOCK_M": 64, "BLOCK_N": 64}


def grid_for(M, N, tile):
    return (triton.cdiv(M, tile["BLOCK_M"]) * triton.cdiv(N, tile["BLOCK_N"]),)


def gemm(x, w):
    (M, K), N = x.shape, w.shape[0]
    out, tile = x.new_empty((M, N)), tile_for(M)
    gemm_kernel[grid_for(M, N, tile)](x, w, out, M, N, K, BLOCK_K=64, **tile)
    return out


def scaled_gemm(x, w, x_scale, w_scale, dtype):
    (M, K), N = x.shape, w.shape[0]
    out, tile = x.new_empty((M, N), dtype=dtype), tile_for(M)
    scaled_gemm_kernel[grid_for(M, N, tile)](x, w, x_scale, w_scale, out, M, N, K, BLOCK_K=128, **tile)
    return out
