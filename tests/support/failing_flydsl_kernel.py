"""A buffer load to LDS, which gfx950 has and gfx1250 lacks.

For gfx1250 LLVM aborts. Without the `s_waitcnt`, FlyDSL 0.5 only prints an error, drops the load and succeeds.
"""

import flydsl.compiler as flyc
import flydsl.expr as fx

LANES = 64


@flyc.kernel
def reverse_via_lds(src: fx.Pointer, dst: fx.Pointer):
    lane = fx.thread_idx.x
    stage = fx.get_dyn_shared(fx.Float32)
    rsrc = fx.rocdl.get_buffer_rsrc(fx.rocdl.make_buffer_ptr(src))
    # One dword per lane, global -> LDS with no register in between. gfx1250 has no such instruction.
    fx.rocdl.buffer_load_to_lds(rsrc, fx.to_llvm_ptr(stage), lane * 4, size_bytes=4)
    fx.rocdl.s_waitcnt(0)
    fx.barrier()
    dst[lane] = stage[LANES - 1 - lane]


@flyc.jit
def launch(src: fx.Pointer, dst: fx.Pointer):
    reverse_via_lds(src, dst).launch(grid=(1, 1, 1), block=(LANES, 1, 1), smem=LANES * 4)
