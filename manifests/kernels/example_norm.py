"""RMSNorm over the last dimension."""

import triton
import triton.language as tl


@triton.jit
def rms_norm_kernel(x, weight, out, row_stride, width, eps, BLOCK: tl.constexpr):
    """One program for each row, which must fit in BLOCK columns. `out` is contiguous."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    values = tl.load(x + row * row_stride + columns, mask=inside, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / width + eps)
    gains = tl.load(weight + columns, mask=inside).to(tl.float32)
    tl.store(out + row * width + columns, (values * scale * gains).to(out.dtype.element_ty), mask=inside)


def rms_norm(x, weight, eps=1e-6):
    rows, width = x.shape
    out = x.new_empty((rows, width))
    block = max(triton.next_power_of_2(width), 1024)
    rms_norm_kernel[(rows,)](x, weight, out, x.stride(0), width, eps, BLOCK=block, num_warps=8)
    return out
