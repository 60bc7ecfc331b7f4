# DeepSeek-R1's GEMM shapes, for any batch up to 8,192 tokens. The tables' tiles are plausible, not tuned.
version: 1
name: deepseek-r1
targets: [gfx942, gfx950, gfx1250, sm_90]
python_path: [../kernels]
kernels:
  - name: router
    call: example_deepseek:router
    args: {x: "bf16[M, K]", w: "bf16[N, K]"}
    shapes: {M: 1..8192, N: 256, K: 7168}

  - name: projection
    call: example_deepseek:projection
    args: {x: "i8[M, K]", w: "i8[N, K]", x_scale: "fp32[M]", w_scale: "fp32[N]"}
    shapes:
      - {M: 1..8192, N: 2112, K: 7168}
      - {M: 1..8192, N: 7168, K: 16384}
      - {M: 1..8192, N: [24576, 6144], K: 1536}

  - name: per_head
    call: example_deepseek:per_head
    args: {x: "bf16[H, M, K]", w: "bf16[H, N, K]"}
    shapes: {M: 1..8192, H: 128, N: 512, K: 128}
