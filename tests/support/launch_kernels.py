"""Kernels that between them take every kind of argument and every kind of launch."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@triton.jit
def scalars(
    out,
    flag,
    i8: tl.int8,
    i32,
    i16: tl.int16,
    u8: tl.uint8,
    i64,
    u64,
    u16: tl.uint16,
    u32: tl.uint32,
    half: tl.float16,
    double: tl.float64,
    brain: tl.bfloat16,
    single,
    one,
    nothing,
    pair,
):
    tl.static_assert(nothing is None)
    values = (flag, i8, i32, i16, u8, i64, u64, u16, u32, half, double, brain, single, pair[0], pair[1][1])
    for at in tl.static_range(len(values)):
        tl.store(out + at, values[at].to(tl.float64) * one)
    tl.store(out + 15, tl.load(pair[1][0]).to(tl.float64))


@triton.jit
def copy(source, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(source + at))


@triton.jit
def transpose(source, out, SIDE: tl.constexpr):
    at = tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
    tl.store(out + at, tl.trans(tl.load(source + at)))


@triton.jit
def from_descriptor(source, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    tile = source.load([tl.program_id(0) * ROWS, 0])
    at = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tl.store(out + at, tile)


@triton.jit
def makes_descriptor(source, out, rows, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    from_descriptor(
        tl.make_tensor_descriptor(source, [rows, COLUMNS], [COLUMNS, 1], [ROWS, COLUMNS]), out, ROWS, COLUMNS
    )


@gluon.jit
def from_tdm(source):
    buffer = gl.allocate_shared_memory(source.dtype, source.block_shape, source.layout)
    gl.amd.gfx1250.tdm.async_load(source, [0] * len(source.block_shape), buffer)
    gl.amd.gfx1250.tdm.async_wait(0)
