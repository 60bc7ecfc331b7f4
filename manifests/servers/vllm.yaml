# vLLM 0.36.0's Triton kernels, at the sizes of Qwen3-30B-A3B on one GPU. See docs/guides/servers.md.
version: 1
name: vllm
targets: [gfx942, gfx950, sm_90]
env:
  HF_HUB_OFFLINE: "1"
  VLLM_NO_USAGE_STATS: "1"
  TVM_FFI_DISABLE_TORCH_C_DLPACK: "1"  # Otherwise each import compiles a C++ add-on.
native_ops:
  - vllm._C_stable_libtorch
  - vllm._moe_C_stable_libtorch
  - torchvision._meta_registrations  # It fails if torchvision was built for another build of torch.
  - _C::cutlass_scaled_mm_supports_fp8 = true
  - _C::cutlass_scaled_mm_supports_block_fp8 = true
  - _C::per_token_group_fp8_quant
  - _C::silu_and_mul
  - _moe_C::moe_align_block_size
  - _moe_C::moe_sum

x-tokens: &tokens 1..64
# On AMD, a cache of more than 2 GiB needs variants of its own.
x-heads: &heads {HEADS: 32, KV_HEADS: 4, HEAD_SIZE: 128, PAGES: [16384, 131072]}

kernels:
  - name: attention  # With the KV store.
    call: vllm_hosts:attention
    shapes:
      - {<<: *heads, REQUESTS: *tokens, QUERY: 1, CONTEXT: [64, 4096], MAX_LEN: 4096}
      - {<<: *heads, REQUESTS: [1, 2, 16], QUERY: [2, 16, 512], CONTEXT: [512, 4096], MAX_LEN: 4096}

  - name: moe
    call: vllm_hosts:moe
    shapes: {M: *tokens, HIDDEN: 2048, INTERMEDIATE: 768, EXPERTS: 128, TOP_K: 8, DTYPE: bf16}

  - name: block_fp8_gemm
    call: vllm.model_executor.layers.quantization.utils.fp8_utils:w8a8_triton_block_scaled_mm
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
    call: vllm_hosts:lora
    shapes: {M: *tokens, N: 2048, K: 4096, RANK: 16, ADAPTERS: 1}

  - name: sampling
    call: vllm_hosts:sampling
    shapes: {M: *tokens, VOCABULARY: 151936}

  - name: warm_up
    call: vllm_engine:start
    args: {model: model}
    data: {async_utils.py: [1], outputs.py: [1]}  # The tokens that the warm-up samples, and their number.
    env:
      VLLM_ENABLE_V1_MULTIPROCESSING: "0"  # A call entry traces one process.
      VLLM_HOST_IP: 127.0.0.1
      GLOO_SOCKET_IFNAME: lo
      VLLM_ROCM_USE_SKINNY_GEMM: "0"  # These C++ GEMMs and torch's launch no Triton kernel.
      VLLM_USE_FLASHINFER_SAMPLER: "0"
    native_ops:
      - vllm.vllm_flash_attn._vllm_fa2_C
      - vllm.vllm_flash_attn._vllm_fa3_C
      - _C::get_cuda_view_from_cpu_tensor = empty_like
      - _C::rms_norm
      - _C::fused_add_rms_norm
      - _C::rotary_embedding
      - _moe_C::topk_softmax
