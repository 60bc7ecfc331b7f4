"""SwiGLU in Gluon, where the kernel states its own layout: out = silu(gate) * up."""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def swiglu_kernel(gate, up, out, count, BLOCK: gl.constexpr, WAVE: gl.constexpr):
    # Eight neighbouring elements for each thread make one 128-bit load.
    layout: gl.constexpr = gl.BlockedLayout([8], [WAVE], [gl.num_warps()], [0])
    at = gl.program_id(0) * BLOCK + gl.arange(0, BLOCK, layout=layout)
    inside = at < count
    g = gl.load(gate + at, mask=inside).to(gl.float32)
    u = gl.load(up + at, mask=inside).to(gl.float32)
    gl.store(out + at, (g / (1 + gl.exp(-g)) * u).to(out.dtype.element_ty), mask=inside)


def swiglu(gate, up):
    out, count = gate.new_empty(gate.shape), gate.numel()
    wave = triton.runtime.driver.active.get_current_target().warp_size
    swiglu_kernel[(triton.cdiv(count, 2048),)](gate, up, out, count, BLOCK=2048, WAVE=wave)
    return out
