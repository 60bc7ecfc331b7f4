# This build fails, as it should. Past 16 tokens gfx1250 has no tuned row, and the host code's guess
# asks for an instruction that gfx1250 lacks. A server would die of that at its first such batch.
version: 1
name: experts-abort
targets: [gfx950, gfx1250]
python_path: [.]
kernels:
  - name: experts
    call: example_experts:experts
    args: {x: "fp32[8, tokens, 128]", w: "fp32[8, 256, 128]"}
    shapes: {tokens: 1..256}
