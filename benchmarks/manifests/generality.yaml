# For benchmarks/generality.py. The drawn shapes lie outside the traced ones, and take the same configs.
version: 1
name: generality
targets: [sm_90]
python_path: [../../manifests/kernels]
generalize: true
kernels:
  - name: gemm
    call: example_gemm:gemm
    args: ["bf16[M, K]", "bf16[N, K]"]
    shapes: {M: 64..512 step 64, N: 4096, K: 4096}
    x-timed: {M: 4096, N: 4096, K: 4096}
    x-random: {M: [513, 4000], N: [1, 2000], K: [1, 2000]}

  - &rows
    name: rms_norm
    call: example_norm:rms_norm
    args: ["bf16[M, H]", "bf16[H]"]
    shapes: {M: 16..512 step 16, H: 4096}
    x-timed: {M: 8192, H: 4096}
    x-random: {M: [513, 4000], H: [2049, 4096]}

  - <<: *rows
    name: liger_rms_norm
    call: liger_kernel.ops:LigerRMSNormFunction.apply
    args: ["bf16[M, H]", "bf16[H]", 1.0e-6]

  - <<: *rows
    name: liger_layer_norm
    call: liger_kernel.ops:LigerLayerNormFunction.apply
    args: ["bf16[M, H]", "bf16[H]", "bf16[H]", 1.0e-6]

  - <<: *rows
    name: liger_softmax
    call: liger_kernel.ops:LigerSoftmaxFunction.apply
    args: ["bf16[M, H]"]

  - <<: *rows
    name: liger_swiglu
    call: liger_kernel.ops:LigerSiLUMulFunction.apply
    args: ["bf16[M, H]", "bf16[M, H]"]
    dynamic: [n_cols]

  - <<: *rows
    name: liger_geglu
    call: liger_kernel.ops:LigerGELUMulFunction.apply
    args: ["bf16[M, H]", "bf16[M, H]"]
    dynamic: [n_cols]
