# The kernels of a small transformer layer.
version: 1
name: serving
targets: [gfx942, gfx950, gfx1250, sm_90]
python_path: [kernels]
kernels:
  - name: rms_norm
    kernel: example_norm:rms_norm_kernel
    signature: {x: "*bf16:16", weight: "*bf16:16", out: "*bf16:16", row_stride: "i32:16", width: "i32:16", eps: fp32}
    configs: [{num_warps: 8}]
    matrix: {BLOCK: [1024, 4096, 8192]}
    limits: {spills: 0}

  - name: gemm
    kernel: example_gemm:gemm_kernel
    signature: {x: "*bf16:16", w: "*bf16:16", out: "*bf16:16", M: i32, N: "i32:16", K: "i32:16"}
    configs: &tiles
      - {BLOCK_M: 16, BLOCK_N: 64}
      - {BLOCK_M: 64, BLOCK_N: 64}
    matrix: {BLOCK_K: [64]}

  - name: scaled_gemm
    kernel: example_gemm:scaled_gemm_kernel
    signature:
      x: "*i8:16:small"
      w: "*i8:16:small"
      x_scale: "*fp32:16:small"
      w_scale: "*fp32:16:small"
      out: "*bf16:16:small"
      M: i32
      N: "i32:16"
      K: "i32:16"
    configs: *tiles
    matrix: {BLOCK_K: [128]}

  - name: swiglu
    kernel: example_gluon:swiglu_kernel
    signature: {gate: "*bf16:16", up: "*bf16:16", out: "*bf16:16", count: "i32:16"}
    matrix: {BLOCK: [2048], WAVE: [32, 64]}
    exclude:
      - {target: [gfx942, gfx950], WAVE: 32}
      - {target: [gfx1250, sm_90], WAVE: 64}
