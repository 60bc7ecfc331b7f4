"""The Triton kernels of the frozen releases. Their identities are stored, so do not edit them."""

import enum

import triton
import triton.language as tl


class Activation(enum.Enum):
    RELU = 2
    GELU = 3


class Settings:
    ACTIVATION = Activation.RELU
    GAIN = 3


@triton.constexpr_function
def gain():
    return Settings.GAIN + Settings.ACTIVATION.value


@triton.jit
def gained(value):
    return value * gain()


@triton.jit
def scale(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, gained(tl.load(x + at, mask=at < n)), mask=at < n)


@triton.autotune([triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 64})], ["n"])
@triton.jit
def tuned(x, n, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), n)


@triton.jit
def picky(x, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK <= 64, "BLOCK is too large")
    tl.store(x + tl.arange(0, BLOCK), 1)


@triton.jit
def fill(pair, APPLY: tl.constexpr, BLOCK: tl.constexpr):
    tl.store(pair[0] + tl.arange(0, BLOCK), APPLY(pair[1]))


@triton.jit
def rows(x, M, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), M)


@triton.jit
def double(x, out, M, N, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < M * N) * 2, at < M * N)


def host(x):
    rows[(1,)](x, x.shape[0], BLOCK=16 if x.shape[0] < 32 else 64)


def recorded(x):
    fill[(1,)]((x, 5), gained, BLOCK=32)
