version: 1
name: launch
targets: [sm_90]
python_path: [../manifests/kernels]
kernels:
  - name: gemm
    kernel: example_gemm:gemm_kernel
    signature: {x: "*bf16:16", w: "*bf16:16", out: "*bf16:16", M: "i32:16", N: "i32:16", K: "i32:16"}
    matrix: {BLOCK_M: [16, 32, 64, 128], BLOCK_N: [32, 64, 128], BLOCK_K: [32, 64]}
  - {name: small, call: "launched.py:launch_all", generalize: false, winners: {config: {BLOCK: 64}}}
