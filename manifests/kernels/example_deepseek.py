"""The projections of DeepSeek-R1's attention and router, with tiles from a table for each architecture."""

import functools
import json
from pathlib import Path

import torch
import triton
import triton.language as tl
from example_gemm import gemm_kernel, grid_for, product, scaled_gemm_kernel, store_tile, tile_of

TABLES = Path(__file__).parent / "tables"


@functools.cache
def table_for(N, K):
    """A table for this shape replaces the architecture's, which replaces the one for any architecture."""
    arch = triton.runtime.driver.active.get_current_target().arch
    names = (f"{arch}-GEMM-N={N}-K={K}.json", f"{arch}-GEMM.json", "DEFAULT.json")
    return json.loads(next(TABLES / name for name in names if (TABLES / name).exists()).read_text())


def config_for(M, N, K):
    table = table_for(N, K)
    bounds = sorted(int(bucket.removeprefix("M_LEQ_")) for bucket in table if bucket != "any")
    return table[next((f"M_LEQ_{bound}" for bound in bounds if bound >= M), "any")]


def router(x, w):
    """bf16 [M, K] by [experts, K]."""
    (M, K), N = x.shape, w.shape[0]
    out, config = x.new_empty((M, N)), config_for(M, N, K)
    gemm_kernel[grid_for(M, N, config)](x, w, out, M, N, K, **config)
    return out


def projection(x, w, x_scale, w_scale):
    """int8 [M, K] by [N, K], with a scale for each row of both."""
    (M, K), N = x.shape, w.shape[0]
    out, config = torch.empty((M, N), dtype=torch.bfloat16, device=x.device), config_for(M, N, K)
    scaled_gemm_kernel[grid_for(M, N, config)](x, w, x_scale, w_scale, out, M, N, K, **config)
    return out


@triton.jit(do_not_specialize=["M"])
def per_head_kernel(x, w, out, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    head = tl.program_id(1).to(tl.int64)
    rows, columns = tile_of(M, N, BLOCK_M, BLOCK_N, 8)
    tile = product(x + head * M * K, w + head * N * K, rows, columns, M, N, K, BLOCK_K, tl.float32)
    store_tile(out + head * M * N, tile, rows, columns, M, N)


def per_head(x, w):
    """bf16 [heads, M, K] by [heads, N, K], as latent attention absorbs its up-projection."""
    (heads, M, K), N = x.shape, w.shape[1]
    out, config = x.new_empty((heads, M, N)), config_for(M, N, K)
    per_head_kernel[(*grid_for(M, N, config), heads)](x, w, out, M, N, K, **config)
    return out
