"""A program that launches kernels in every way that Triton allows. It knows nothing of build-farm."""

import collections
import enum
import sys

import launch_kernels
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

Pair = collections.namedtuple("Pair", "pointer count")


class Mode(enum.Enum):
    PLAIN = 1
    TWICE = 2


TWICE = tl.constexpr(Mode.TWICE)


@triton.jit
def negate(x):
    return -x


@triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@triton.jit(do_not_specialize=["shift"])
def apply(
    x,
    bias,
    n,
    shift,
    gain=2.0,
    BLOCK: tl.constexpr = 64,
    EVEN: tl.constexpr = False,
    AS: tl.constexpr = tl.float32,
    THEN: tl.constexpr = None,
    MODE: tl.constexpr = Mode.PLAIN,
):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = None if EVEN else at < n
    value = (tl.load(x + at, mask=inside) * gain + shift).to(AS)
    if bias is not None:
        value += tl.load(bias)
    if THEN is not None:
        value = THEN(value)
    tl.store(x + at, value * (2 if MODE == TWICE else 1), mask=inside)


@triton.jit
def fill(pair, VALUES: tl.constexpr):
    tl.store(pair.pointer + pair.count, VALUES[0])


def main(device):
    torch.manual_seed(0)
    x, bias = torch.randn(256, device=device), torch.ones(1, device=device)
    apply[(4,)](x, None, 256, 1, BLOCK=64)
    apply[lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),)](x[1:], bias, 17, 16, BLOCK=32, num_warps=2)
    apply[(1,)](shift=0, n=1, bias=bias, x=x, gain=0.5, BLOCK=64, AS=tl.float16, THEN=negate, MODE=Mode.TWICE)
    for values in [(1,), (True,), (0.0,)]:
        fill[(1,)](Pair(x, 3), values)

    out = torch.zeros(16, dtype=torch.float64, device=device)
    numbers = (True, 100, -7, -300, 200, -(2**40) - 1, 2**63 + 1, 60000, 4_000_000_001, 0.3, 1e-300, 3.14159, 0.1)
    launch_kernels.scalars[(1,)](out, *numbers, 1, None, (32, (x, -2.5)))

    big, copies = torch.randn(4096, device=device), torch.zeros(4, 4096, device=device)
    warm = launch_kernels.copy.warmup(torch.float32, torch.float32, BLOCK=512, grid=(1,))
    assert warm.metadata.num_warps == 4 and warm.name == "copy"
    warm[(8, 1, 1)](big, copies[0], 512)
    launch_kernels.copy[(4,)](big, copies[1], 1024, launch_cooperative_grid=True)
    if triton.runtime.driver.active.get_current_target().arch in (90, "gfx1250"):
        launch_kernels.copy[(4,)](big, copies[2], 1024, num_ctas=2)

    half = torch.randn(3, 96, 64, device=device).half()
    workspace = torch.empty(4096, dtype=torch.int8, device=device)
    triton.set_allocator(lambda size, alignment, stream: workspace)
    launch_kernels.from_descriptor[(3,)](TensorDescriptor.from_tensor(half[0], [32, 64]), half[1], 32, 64)
    launch_kernels.makes_descriptor[(3,)](half[0], half[2], 96, 32, 64)
    return [x, out, copies, half]


if __name__ == "__main__":
    results = main(sys.argv[1])
    torch.save([result.cpu() for result in results], sys.argv[2])
