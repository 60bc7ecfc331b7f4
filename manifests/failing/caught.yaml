# This manifest fails on purpose. Under the JIT, the first entry aborts a live server on gfx1250,
# and the second compiles quietly and is refused only when it is loaded.
version: 1
name: caught
python_path: [../kernels]
kernels:
  - name: timestamp
    kernel: clock.py:timestamp_kernel
    targets: [gfx942, gfx1250]
    signature: {out: "*i64:16:small"}

  - name: deep_gemm
    kernel: example_gemm:gemm_kernel
    targets: [gfx942, gfx950]
    signature: {x: "*bf16:16:small", w: "*bf16:16:small", out: "*bf16:16:small", M: i32, N: "i32:16", K: "i32:16"}
    configs:
      - {BLOCK_M: 128, BLOCK_N: 64, BLOCK_K: 128, num_warps: 8, num_stages: 3}
