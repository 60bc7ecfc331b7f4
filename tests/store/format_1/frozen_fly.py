"""The FlyDSL kernel of the frozen releases. Its IR is stored, so do not edit it."""

import flydsl.compiler as flyc
import flydsl.expr as fx


@flyc.kernel
def add_kernel(x: fx.Tensor, amount: fx.Float32, STEP: fx.Constexpr[int]):
    x[fx.thread_idx.x * STEP] = x[fx.thread_idx.x] + amount


@flyc.jit
def add(x: fx.Tensor, amount: fx.Float32, blocks: fx.Int32, STEP: fx.Constexpr[int]):
    add_kernel(x, amount, STEP).launch(grid=(blocks, 1, 1), block=(64, 1, 1))
