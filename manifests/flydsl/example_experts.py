"""An expert GEMM in FlyDSL: out[e] = x[e] @ w[e].T, for tokens that are already sorted by expert."""

import csv
import functools
from pathlib import Path

import flydsl.compiler as flyc
import flydsl.expr as fx
import torch
from flydsl.runtime.device import get_rocm_arch

# A work-group's threads, the columns that it computes, and the depth of one step.
LANES = 64


@functools.cache
def make_gemm(n: int, k: int, tile_m: int, direct_to_lds: bool):
    @flyc.kernel
    def expert_gemm(x: fx.Pointer, w: fx.Pointer, out: fx.Pointer, tokens: fx.Int32):
        lane, expert = fx.thread_idx.x, fx.block_idx.z
        column, first = fx.block_idx.x * LANES + lane, fx.block_idx.y * tile_m
        # A row past the end repeats the last one, and so stores the same value again.
        rows = [expert * tokens + (first + r < tokens).select(first + r, tokens - 1) for r in range(tile_m)]
        tile = fx.get_dyn_shared(fx.Float32)
        sums = [fx.Float32(0.0) for _ in range(tile_m)]
        for step in fx.range_constexpr(k // LANES):
            for r in fx.range_constexpr(tile_m):
                at = rows[r] * k + step * LANES + lane
                if fx.const_expr(direct_to_lds):
                    # From memory to LDS with no register between. gfx950 has this instruction, and gfx1250 has not.
                    buffer = fx.rocdl.get_buffer_rsrc(fx.rocdl.make_buffer_ptr(x))
                    fx.rocdl.buffer_load_to_lds(buffer, fx.to_llvm_ptr(tile + r * LANES), at * 4, size_bytes=4)
                else:
                    tile[r * LANES + lane] = x[at]
            if fx.const_expr(direct_to_lds):
                fx.rocdl.s_waitcnt(0)
            fx.barrier()
            for depth in range(LANES):
                weight = w[(expert * n + column) * k + step * LANES + depth]
                sums = [sums[r] + tile[r * LANES + depth] * weight for r in range(tile_m)]
            fx.barrier()
        for r in fx.range_constexpr(tile_m):
            out[rows[r] * n + column] = sums[r]

    @flyc.jit
    def launch(x: fx.Pointer, w: fx.Pointer, out: fx.Pointer, experts: fx.Int32, tokens: fx.Int32, stream: fx.Stream):
        grid = (n // LANES, (tokens + tile_m - 1) // tile_m, experts)
        expert_gemm(x, w, out, tokens).launch(grid=grid, block=(LANES, 1, 1), smem=tile_m * LANES * 4, stream=stream)

    return launch


@functools.cache
def tuned_rows() -> list[dict[str, str]]:
    with Path(__file__).with_name("tuned_experts.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def choose(tokens: int, n: int, k: int) -> tuple[int, bool]:
    for row in tuned_rows():
        if (row["arch"], int(row["n"]), int(row["k"])) == (get_rocm_arch(), n, k) and tokens <= int(row["tokens"]):
            return int(row["tile_m"]), row["direct_to_lds"] == "1"
    # Nobody has tuned this shape on this GPU. The guess was written when every GPU could load straight to LDS.
    return (2 if tokens < 64 else 4), True


def experts(x: torch.Tensor, w: torch.Tensor, stream: int = 0) -> torch.Tensor:
    (count, tokens, k), n = x.shape, w.shape[1]
    assert n % LANES == k % LANES == 0 and x.dtype == w.dtype == torch.float32
    assert x.is_contiguous() and w.is_contiguous()
    out = x.new_empty(count, tokens, n)
    pointers = [flyc.from_c_void_p(fx.Float32, tensor.data_ptr()) for tensor in (x, w, out)]
    make_gemm(n, k, *choose(tokens, n, k))(*pointers, count, tokens, stream)
    return out
