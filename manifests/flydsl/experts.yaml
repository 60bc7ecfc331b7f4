# experts_abort.yaml with a fallback that gfx1250 can lower. The program needs no change to get it.
version: 1
name: experts
targets: [gfx950, gfx1250]
python_path: [.]
kernels:
  - name: experts
    call: example_experts:experts
    args: {x: "fp32[8, tokens, 128]", w: "fp32[8, 256, 128]"}
    shapes: {tokens: 1..256}
    fallbacks: [{direct_to_lds: false}]
