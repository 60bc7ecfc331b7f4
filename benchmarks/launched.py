"""The kernels whose launches `benchmarks.launch` times, each launched as a library would."""

import torch
import triton
import triton.language as tl


@triton.jit
def small(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n), at < n)


# fmt: off
@triton.jit
def wide(
    q, k, v, bias, table, out, scale, M, N, heads, q_b, q_h, q_m, k_b, k_h, k_n, v_b, v_h, v_n, out_b, out_m,
    DIM: tl.constexpr, CAUSAL: tl.constexpr, HAS_BIAS: tl.constexpr, BLOCK: tl.constexpr,
):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at * out_m, tl.load(q + at * q_m, at < M) * scale, at < M)
# fmt: on


guessed = triton.heuristics({"HAS_BIAS": lambda args: args["bias"] is not None})(wide)
tuned = triton.autotune([triton.Config({"BLOCK": block}) for block in (32, 64)], ["M", "N"])(wide)


def batches(count, device="cuda"):
    """For each kernel, a function that launches it `count` times."""
    x, out = torch.zeros(2, 4096, device=device)
    rest = (x, x, x, x, x, out, 0.5, 2, 128, 8, 4096, 512, 64, 4096, 512, 64, 4096, 512, 64, 4096, 64)

    def four():
        for _ in range(count):
            small[(1,)](x, out, 64, BLOCK=64)

    def under_heuristics():
        for _ in range(count):
            guessed[(1,)](*rest, DIM=64, CAUSAL=True, BLOCK=64)

    def under_autotune():
        for _ in range(count):
            tuned[lambda meta: (-(-2 // meta["BLOCK"]),)](*rest, DIM=64, CAUSAL=True, HAS_BIAS=True)

    return {"4 arguments": four, "25 under @heuristics": under_heuristics, "25 under @autotune": under_autotune}


def launch_all():
    for batch in batches(1).values():
        batch()
