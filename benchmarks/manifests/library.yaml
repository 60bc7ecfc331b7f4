# Half of the variants read GRID_MN. The other half differ only in their name and in whether 16 divides M.
version: 1
name: library
targets: [gfx942]
python_path: [.., ../../manifests/kernels]
kernels:
  - name: spread
    call: library:gemm
    args: {x: "bf16[M, K]", w: "bf16[N, K]", spread: true}
    shapes: {M: 1..2048, N: 2112, K: 7168}
  - name: plain
    call: library:gemm
    args: {x: "bf16[M, K]", w: "bf16[N, K]", spread: false}
    shapes: {M: 1..2048, N: 2112, K: 7168}
