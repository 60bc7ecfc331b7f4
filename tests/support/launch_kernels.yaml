version: 1
name: launches
targets: [gfx942, gfx950, gfx1250, sm_90]
python_path: [.]
kernels:
  - name: scalars
    kernel: launch_kernels:scalars
    signature:
      {out: "*fp64:16:small", flag: u1, i32: i32, i64: i64, u64: u64, single: fp32, one: 1, nothing: null,
       pair: ["i32:16", ["*fp32:16:small", fp32]]}
  - name: copy
    kernel: launch_kernels:copy
    signature: &two {source: "*fp32:16:small", out: "*fp32:16:small"}
    matrix: {BLOCK: [1024], launch_cooperative_grid: [false, true]}
  - name: cluster
    kernel: launch_kernels:copy
    signature: *two
    targets: [gfx1250, sm_90]
    configs: [{BLOCK: 1024, num_ctas: 2}]
  - name: early_start
    kernel: launch_kernels:copy
    signature: *two
    targets: [sm_90]
    configs: [{BLOCK: 1024, launch_pdl: true}]
  - name: transpose
    kernel: launch_kernels:transpose
    signature: *two
    configs: [{SIDE: 128, num_warps: 8}]
  - name: from_descriptor
    kernel: launch_kernels:from_descriptor
    signature: {source: "tensordesc<fp16[32, 64]>", out: "*fp16:16:small"}
    configs: &tile [{ROWS: 32, COLUMNS: 64}]
  - name: makes_descriptor
    kernel: launch_kernels:makes_descriptor
    signature: {source: "*fp16:16:small", out: "*fp16:16:small", rows: "i32:16"}
    configs: *tile
