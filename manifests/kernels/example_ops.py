"""The kernels of ops.yaml. Each computes x[M, K] @ w[N, K].T, and none has a host function: the manifest is that."""

import triton
import triton.language as tl
from example_gemm import product, store_tile, tile_of


@triton.jit
def gemm_a16w16_kernel(
    x, w, bias, out, M, N, K, x_stride, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
):
    """The rows of x may lie apart, as in a slice of a wider activation."""
    rows, columns = tile_of(M, N, BLOCK_M, BLOCK_N, 8)
    depth = tl.arange(0, BLOCK_K)
    left = x + (rows % M)[:, None] * x_stride + depth[None, :]
    right = w + (columns % N)[None, :] * K + depth[:, None]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        a = tl.load(left + start, mask=depth[None, :] < K - start, other=0)
        b = tl.load(right + start, mask=depth[:, None] < K - start, other=0)
        total = tl.dot(a, b, total)
    if bias is not None:
        total += tl.load(bias + columns % N).to(tl.float32)[None, :]
    store_tile(out, total, rows, columns, M, N)


@triton.jit
def batched_gemm_a8w8_kernel(
    x, w, x_scale, w_scale, out, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
):
    """int8 operands, with a scale for each row of x and of w. The grid's second axis is the batch."""
    rows, columns = tile_of(M, N, BLOCK_M, BLOCK_N, 8)
    x_rows, w_rows = tl.program_id(1).to(tl.int64) * M, tl.program_id(1).to(tl.int64) * N
    total = product(x + x_rows * K, w + w_rows * K, rows, columns, M, N, K, BLOCK_K, tl.int32).to(tl.float32)
    scales = tl.load(x_scale + x_rows + rows % M)[:, None] * tl.load(w_scale + w_rows + columns % N)[None, :]
    store_tile(out + x_rows * N, total * scales, rows, columns, M, N)


@triton.jit
def gemm_a8w8_bpreshuffle_kernel(
    x, w, x_scale, w_scale, out, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
):
    """fp8 operands. w lies in tiles of 16 rows by 32 columns, so that a wave reads each in one stretch."""
    rows, columns = tile_of(M, N, BLOCK_M, BLOCK_N, 8)
    depth, inside = tl.arange(0, BLOCK_K), columns % N
    left = x + (rows % M)[:, None] * K + depth[None, :]
    right = w + (inside // 16 * 16 * K + inside % 16 * 32)[None, :] + (depth // 32 * 512 + depth % 32)[:, None]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        # Hopper adds up fp8 products in fewer bits than fp32, unless it is told how often to carry them over.
        total = tl.dot(tl.load(left + start), tl.load(right + start * 16), total, max_num_imprecise_acc=BLOCK_K)
    scales = tl.load(x_scale + rows % M)[:, None] * tl.load(w_scale + inside)[None, :]
    store_tile(out, total * scales, rows, columns, M, N)


@triton.jit
def gemm_a4w4_kernel(
    x, w, x_scale, w_scale, out, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
):
    """MXFP4: two e2m1 values to a byte, the first in the low half, and an e8m0 scale for every 32 along K.

    `out` has whole tiles of 32 rows, and those past M are set to zero.
    """
    padded = tl.cdiv(M, 32) * 32
    rows, columns = tile_of(padded, N, BLOCK_M, BLOCK_N, 8)
    pairs, groups = tl.arange(0, BLOCK_K // 2), tl.arange(0, BLOCK_K // 32)
    left = x + (rows % M)[:, None] * (K // 2) + pairs[None, :]
    right = w + (columns % N)[None, :] * (K // 2) + pairs[:, None]
    left_scale = x_scale + (rows % M)[:, None] * (K // 32) + groups[None, :]
    right_scale = w_scale + (columns % N)[:, None] * (K // 32) + groups[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(K // BLOCK_K):
        a, a_scale = tl.load(left + step * (BLOCK_K // 2)), tl.load(left_scale + step * (BLOCK_K // 32))
        b, b_scale = tl.load(right + step * (BLOCK_K // 2)), tl.load(right_scale + step * (BLOCK_K // 32))
        total = tl.dot_scaled(a, a_scale, "e2m1", b, b_scale, "e2m1", total)
    store_tile(out, tl.where(rows[:, None] < M, total, 0), rows, columns, padded, N)


def preshuffle(w):
    """A torch tensor [N, K] in the layout that gemm_a8w8_bpreshuffle takes."""
    N, K = w.shape
    return w.view(N // 16, 16, K // 32, 32).transpose(1, 2).contiguous()
