"""A kernel that reads a counter which older AMD GPUs have, and gfx1250 does not."""

import triton
import triton.language as tl
from triton.language import core


@core.extern
def memory_clock(_semantic=None):
    intrinsic = {(): ("llvm.amdgcn.s.memtime", tl.int64)}
    return core.extern_elementwise("", "", [], intrinsic, is_pure=False, _semantic=_semantic)


@triton.jit
def timestamp_kernel(out):
    tl.store(out + tl.program_id(0), memory_clock())
