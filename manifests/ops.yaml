# Matrix products that are called by shape: release.op("gemm_a16w16")(x, w). The tables are examples, and not tuned.
version: 1
name: ops
targets: [gfx942, gfx950, gfx1250, sm_90]
python_path: [kernels]
ops:
  - name: gemm_a16w16
    kernel: example_ops:gemm_a16w16_kernel
    dtypes: {T: [bf16, fp16]}
    args:
      x: "T[M, K]:stride(LD, 1)"
      w: "T[N, K]"
      bias: "T[N]:optional:unaligned"
      out: "T[M, N]"
    writes: out
    shapes: {M: 0..16384, N: 16..32768 step 16, K: 16..28672 step 16, LD: 16..32768 step 16}
    tables: kernels/op_tables/A16W16.json
    pass: [x, w, bias, out, M, N, K, x_stride: LD]
    grid: &tiles "cdiv(M, BLOCK_M) * cdiv(N, BLOCK_N)"

  - name: batched_gemm_a8w8
    kernel: example_ops:batched_gemm_a8w8_kernel
    args:
      x: "i8[B, M, K]"
      w: "i8[B, N, K]"
      x_scale: "fp32[B, M]:unaligned"
      w_scale: "fp32[B, N]:unaligned"
      out: "bf16[B, M, N]"
    writes: out
    shapes: {B: 1..128, M: 0..16384, N: 16..2048 step 16, K: 16..2048 step 16}
    tables: kernels/op_tables/A8W8.json
    pass: &scaled [x, w, x_scale, w_scale, out, M, N, K]
    grid: [*tiles, B]

  - name: gemm_a8w8_bpreshuffle
    kernel: example_ops:gemm_a8w8_bpreshuffle_kernel
    targets: [gfx942, gfx950, sm_90]  # Triton 3.6 takes minutes over fp8 products for gfx1250.
    dtypes: {OUT: [bf16, fp16]}
    args:
      x: "fp8[M, K]"
      w: "fp8[N // 16, K // 32, 16, 32]"
      x_scale: "fp32[M]:unaligned"
      w_scale: "fp32[N]:unaligned"
      out: "OUT[M, N]"
    writes: out
    shapes: {M: 0..16384, N: 16..32768 step 16, K: 128..32768 step 128}
    tables:
      - kernels/op_tables/A8W8.json
      - {files: kernels/op_tables/A8W8-tuned.csv, rename: {outdtype: OUT}}
    requires: K % BLOCK_K == 0
    pass: *scaled
    grid: *tiles

  - name: gemm_a4w4
    kernel: example_ops:gemm_a4w4_kernel
    targets: [gfx950]
    args:
      x: "u8[M, K // 2]"
      w: "u8[N, K // 2]"
      x_scale: "u8[M, K // 32]"
      w_scale: "u8[N, K // 32]"
      out: "bf16[ceil(M / 32) * 32, N]"
    writes: out
    shapes: {M: 0..16384, N: 16..32768 step 16, K: 256..32768 step 256}
    tables: kernels/op_tables/gfx950-A4W4.json
    requires: K % BLOCK_K == 0
    pass: *scaled
    grid: "cdiv(ceil(M / 32) * 32, BLOCK_M) * cdiv(N, BLOCK_N)"
