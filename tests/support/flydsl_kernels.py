"""FlyDSL functions of each form that a program may launch. The tests copy this file, and edit the copy."""

import flydsl
import flydsl.compiler as flyc
import flydsl.expr as fx
from elsewhere.helpers import boosted


@flyc.kernel
def add_kernel(x: fx.Tensor, amount: fx.Float32, STEP: fx.Constexpr[int]):
    x[fx.thread_idx.x * STEP] = x[fx.thread_idx.x] + amount


@flyc.jit
def add(x: fx.Tensor, amount: fx.Float32, blocks: fx.Int32, STEP: fx.Constexpr[int]):
    add_kernel(x, amount, STEP).launch(grid=(blocks, 1, 1), block=(64, 1, 1))


def make_pair(threads, lds=0):
    @flyc.kernel
    def boost(x: fx.Pointer):
        x[fx.thread_idx.x] = boosted(x[fx.thread_idx.x])

    @flyc.kernel
    def fill(value: fx.Int64, x: fx.Pointer):
        x[fx.thread_idx.x] = fx.Float32(value)

    @flyc.jit
    def pair(x: fx.Pointer, value: fx.Int64, stream: fx.Stream):
        boost(x).launch(grid=(2, 3, 1), block=(64, 1, 1), stream=stream)
        fill(value, x).launch(grid=(1, 1, 1), block=(threads, 1, 1), smem=lds, stream=stream)

    return pair


@flydsl.autotune([flydsl.Config(LDS=1024), flydsl.Config(LDS=1 << 20)], do_bench=lambda call, **_: call() or 1.0)
@flyc.jit
def tuned(x: fx.Tensor, LDS: fx.Constexpr[int]):
    add_kernel(x, fx.Float32(1.0), 1).launch(grid=(1, 1, 1), block=(64, 1, 1), smem=LDS)


class Stepper:
    def __init__(self):
        self.step = 1

    @flyc.jit
    def run(self, x: fx.Tensor):
        add_kernel(x, fx.Float32(2.0), self.step).launch(grid=(1, 1, 1), block=(64, 1, 1))


STEPPER = Stepper()
COMPILED = {}


def host(x, address=4096):
    """As aiter does it: a factory, raw pointers, and a kept result of flyc.compile."""
    threads = 128 if len(x) > 2 else 64
    arguments = flyc.from_c_void_p(fx.Float32, address), 2**40, 77
    if threads not in COMPILED:
        COMPILED[threads] = flyc.compile[{"waves_per_eu": 2}](make_pair(threads, lds=512), *arguments)
    else:
        COMPILED[threads](*arguments)
    add(flyc.from_dlpack(x[0]), 0.5, 3, 4)
    tuned(x[0])


def step(x, size):
    STEPPER.step = size
    STEPPER.run(x)
