# What the frozen releases were built from: every kind of entry, and every rule that drops a variant.
version: 1
name: frozen
targets: [gfx942, sm_90]
python_path: [.]
kernels:
  - {name: tabled, kernel: "frozen_ops:scale", signature: {x: "*fp32:16:small", n: i32}, tables: tables}
  - name: tuned
    kernel: frozen_ops:tuned
    signature: {x: "*fp32:16:small", n: "i32:16"}
    winners: [{when: {n: 2048}, config: {BLOCK: 64}}]
  - name: picky
    kernel: frozen_ops:picky
    signature: {x: "*fp32:16:small"}
    configs: [{BLOCK: 128}]
    fallbacks: [{BLOCK: 64}]
  - name: known
    kernel: frozen_ops:picky
    signature: {x: "*fp32:16:small"}
    configs: [{BLOCK: 256}]
    known_failures: {BLOCK: 256}
  - name: traced
    call: frozen_ops:host
    args: {x: "T[M]"}
    shapes: [{M: 1..40, T: fp32}, {M: 64..1024 step 64, T: fp16}]
  - {name: seen, recording: seen.jsonl, targets: [gfx942, sm_90]}
  - {name: assembly, objects: copy.co, targets: gfx942}
  - {name: fly, call: "frozen_fly:add", args: {x: "fp32[64]", amount: 0.5, blocks: 7, STEP: 2}, targets: gfx942}
ops:
  - name: double
    kernel: frozen_ops:double
    dtypes: {T: [fp32, fp16]}
    args: {x: "T[M, N]", out: "T[M, N]"}
    writes: out
    shapes: {M: 1..1000, N: 64..4096 step 64}
    tables: tables
    pass: [x, out, M, N]
    grid: ["cdiv(M * N, BLOCK)"]
