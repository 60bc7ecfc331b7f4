"""A small op that uses every key. Its kernel compiles in a tenth of a GEMM's time."""

import json

KERNEL = """
@triton.jit
def affine(x, gain, bias, alpha, out, M, N, stride, BLOCK: tl.constexpr, EVEN: tl.constexpr, OUT: tl.constexpr):
    row, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = row < M if EVEN else (row < M) & (at < N)
    value = alpha * tl.load(x + row * stride + at, inside) * tl.load(gain + at, inside)
    if bias is not None:
        value += tl.load(bias + at, inside)
    tl.store(out + row * N + at, value.to(OUT), inside)
"""
MANIFEST = """\
version: 1
name: demo
targets: [gfx942]
python_path: [.]
ops:
  - name: affine
    kernel: ops:affine
    dtypes: {T: [bf16, fp16]}
    args:
      x: "fp32[M, N]:stride(LD, 1)"
      gain: "fp32[N]"
      bias: "fp32[N]:optional:unaligned"
      alpha: fp32
      out: "T[ceil(M / 4) * 4, N]"
    writes: out
    shapes: {M: 0..1000, N: 64..4096 step 64, LD: 64..4096 step 16}
    tables: tables
    constants: {EVEN: N % BLOCK == 0, OUT: T}
    pass: [x, gain, bias, alpha, out, M, N, stride: LD]
    grid: [M, "cdiv(N, BLOCK)"]
"""
TABLE = {"M_LEQ_16": {"BLOCK": 64}, "any": {"BLOCK": 128}}


def write_sample(project, table=TABLE):
    project.kernels(KERNEL)
    project.write("tables/DEFAULT.json", json.dumps(table, indent=1))
    return project.write("demo.yaml", MANIFEST)
