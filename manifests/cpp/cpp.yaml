# C++ kernels. They need clang for AMD and NVRTC for NVIDIA, so `make build` leaves this folder out.
# The tables have the form of tuned ones, but their configs were not measured.
version: 1
name: cpp
targets: [gfx942, gfx950, sm_90]
python_path: [../kernels]
limits: {spills: 0}
kernels:
  - name: rms_norm
    source: rms_norm.hip
    function: "rms_norm<{T}>"
    targets: [gfx942, gfx950, gfx1250, sm_90]
    matrix: {T: [float, fp16, bf16], THREADS: [256, 1024]}
    block: THREADS

  # Every C++ config of the table, for a host that does its own lookup.
  - name: gemm_tiles
    <<: &gemm
      source: gemm.hip
      function: "gemm<{BLOCK_M}, {BLOCK_N}, {WAVES}>"
      block: WAVES * wave_size
    tables: {files: tuned_gemm.csv, where: {libtype: cpp}, ignore: libtype}

ops:
  # Each row of the tables chooses the C++ kernel or the Triton one.
  - name: gemm
    kernels:
      cpp: *gemm
      triton: {kernel: "example_gemm:gemm_kernel"}
    args: {x: "bf16[M, K]", w: "bf16[N, K]", out: "bf16[M, N]"}
    writes: out
    shapes: {M: 0..16384, N: 1..16384, K: 32..16384 step 32}
    tables:
      - default_gemm.json
      - {files: tuned_gemm.csv, rename: {libtype: kernel}}
    pass: [x, w, out, M, N, K]
    grid: "cdiv(M, BLOCK_M) * cdiv(N, BLOCK_N)"
