# Training ops of liger-kernel 0.8.7 (pip install liger-kernel), forward and backward.
version: 1
name: liger
targets: [sm_90]
kernels:
  - name: rms_norm
    call: liger_kernel.ops:LigerRMSNormFunction.apply
    args: ["bf16[M, H]", "bf16[H]", 1.0e-6]
    shapes: &rows {M: 1..2048, H: [768, 1024, 4096]}
    backward: true

  - name: layer_norm
    call: liger_kernel.ops:LigerLayerNormFunction.apply
    args: ["bf16[M, H]", "bf16[H]", "bf16[H]", 1.0e-6]
    shapes: *rows
    backward: true

  - name: swiglu
    call: liger_kernel.ops:LigerSiLUMulFunction.apply
    args: ["bf16[M, H]", "bf16[M, H]"]
    shapes: *rows
    backward: true

  - name: geglu
    call: liger_kernel.ops:LigerGELUMulFunction.apply
    args: ["bf16[M, H]", "bf16[M, H]"]
    shapes: *rows
    backward: true

  - name: softmax
    call: liger_kernel.ops:LigerSoftmaxFunction.apply
    args: ["bf16[M, H]"]
    shapes: *rows
    backward: true

  - name: cross_entropy
    call: liger_kernel.ops:LigerCrossEntropyFunction.apply
    args: ["bf16[M, H]", "i64[M]", null]
    shapes: *rows
    data:
      cross_entropy.py:404: [1, 2, 16]  # How many labels count: Triton tells 1 and multiples of 16 from the rest.
      cross_entropy_forward: [true]  # The assertions that the labels are in range.
      cross_entropy.py:547: [true, false]  # Whether the incoming gradient is 1.
    backward: true
