# SGLang 1.0.1's Triton kernels, at the sizes of Qwen3-30B-A3B on one GPU. See docs/guides/servers.md.
version: 1
name: sglang
targets: [gfx942, gfx950, sm_90]
env:
  HF_HUB_OFFLINE: "1"
  TVM_FFI_DISABLE_TORCH_C_DLPACK: "1"  # Otherwise each import compiles a C++ add-on.
native_ops:
  - sgl_kernel
  - sglang.kernels.jit.utils.compile.loader  # It builds C++ kernels on demand.
  - torchvision._meta_registrations  # It fails if torchvision was built for another build of torch.

x-tokens: &tokens 1..64
x-heads: &heads {HEADS: 32, KV_HEADS: 4, HEAD_SIZE: 128, SLOTS: 262144}

kernels:
  - name: extend_attention
    call: sglang_hosts:extend_attention
    shapes: {<<: *heads, REQUESTS: [1, 2, 16], QUERY: [1, 7, 16, 512], PREFIX: [0, 1024]}

  - name: decode_attention
    call: sglang_hosts:decode_attention
    shapes: {<<: *heads, REQUESTS: *tokens, SPLITS: 8}

  - name: kv_store
    call: sglang.kernels.ops.kvcache.cache_ops:launch_reshape_and_cache_flash
    args:
      key: &new "bf16[M, KV_HEADS, HEAD_SIZE]"
      value: *new
      key_cache: &cache "bf16[SLOTS // 16, 16, KV_HEADS, HEAD_SIZE]"
      value_cache: *cache
      slot_mapping: "i64[M]"
    shapes: {<<: *heads, M: *tokens}

  - name: moe
    call: sglang_hosts:moe
    shapes: {M: *tokens, HIDDEN: 2048, INTERMEDIATE: 768, EXPERTS: 128, TOP_K: 8, DTYPE: bf16}

  - name: block_fp8_gemm
    call: sglang.kernels.ops.gemm.fp8_kernel:w8a8_block_fp8_matmul_triton
    args:
      A: "fp8[M, K]"
      B: "fp8[N, K]"
      As: "fp32[M, K // 128]"
      Bs: "fp32[N // 128, K // 128]"
      block_size: {list: [128, 128]}
      output_dtype: bf16
    shapes:
      - {M: *tokens, N: 5120, K: 2048}
      - {M: *tokens, N: 2048, K: 4096}

  - name: lora
    call: sglang_hosts:lora
    shapes: {M: *tokens, N: 2048, K: 4096, RANK: 16, ADAPTERS: 8}

  - name: sampling
    call: sglang_hosts:sampling
    shapes: {M: *tokens, VOCABULARY: 151936}
