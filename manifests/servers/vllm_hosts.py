"""Calls vLLM's host functions with the tensors that its engine passes them, for vllm.yaml."""

from types import SimpleNamespace

import torch
from vllm.lora.ops.triton_ops import LoRAKernelMeta, lora_expand, lora_shrink
from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts
from vllm.platforms import current_platform
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl, TritonAttentionMetadataBuilder
from vllm.v1.sample.ops.topk_topp_triton import apply_top_k_top_p_triton
from vllm.v1.worker.gpu.sample.gumbel import apply_temperature, gumbel_sample

PAGE_SIZE = 16
FP8_BLOCK = 128

if not (current_platform.is_rocm() if torch.version.hip else current_platform.is_cuda()):
    raise RuntimeError(f"vLLM detected {type(current_platform).__name__}: install its GPU wheel")


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda")


def attention(REQUESTS, QUERY, CONTEXT, MAX_LEN, HEADS, KV_HEADS, HEAD_SIZE, PAGES):
    """Store the new keys and values, and attend, through the TRITON_ATTN back end."""
    tokens, pages = REQUESTS * QUERY, SimpleNamespace(block_size=PAGE_SIZE, num_kv_heads=KV_HEADS, head_size=HEAD_SIZE)
    config = SimpleNamespace(
        model_config=SimpleNamespace(get_num_attention_heads=lambda parallel: HEADS, rswa_window=None),
        compilation_config=SimpleNamespace(cudagraph_mode=None, static_forward_context={}),
        scheduler_config=SimpleNamespace(max_num_seqs=256),
        parallel_config=None,
        speculative_config=None,
    )
    starts = torch.arange(0, tokens + 1, QUERY, dtype=torch.int32)
    batch = CommonAttentionMetadata(
        query_start_loc=starts.cuda(),
        query_start_loc_cpu=starts,
        seq_lens=empty(REQUESTS, dtype=torch.int32),
        num_reqs=REQUESTS,
        num_actual_tokens=tokens,
        max_query_len=QUERY,
        max_seq_len=CONTEXT,
        block_table_tensor=empty(REQUESTS, MAX_LEN // PAGE_SIZE, dtype=torch.int32),
        slot_mapping=empty(tokens, dtype=torch.int64),
    )
    metadata = TritonAttentionMetadataBuilder(pages, [], config, torch.device("cuda")).build(0, batch)
    backend = TritonAttentionImpl(HEADS, HEAD_SIZE, HEAD_SIZE**-0.5, KV_HEADS, None, None, "auto")
    layer = SimpleNamespace(_k_scale=empty(dtype=torch.float32), _v_scale=empty(dtype=torch.float32))
    query, key, value = empty(tokens, HEADS + 2 * KV_HEADS, HEAD_SIZE).split([HEADS, KV_HEADS, KV_HEADS], dim=1)
    cache = empty(PAGES, KV_HEADS, PAGE_SIZE, 2 * HEAD_SIZE)
    backend.do_kv_cache_update(layer, key, value, cache, batch.slot_mapping)
    backend.forward(layer, query, key, value, cache, metadata, empty(tokens, HEADS, HEAD_SIZE))


def moe(M, HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, DTYPE):
    shapes = (EXPERTS, 2 * INTERMEDIATE, HIDDEN), (EXPERTS, HIDDEN, INTERMEDIATE)
    dtype, quantization = torch.bfloat16, None
    if DTYPE == "fp8":
        scales = [empty(E, N // FP8_BLOCK, K // FP8_BLOCK, dtype=torch.float32) for E, N, K in shapes]
        dtype = current_platform.fp8_dtype()
        quantization = fp8_w8a8_moe_quant_config(*scales, block_shape=[FP8_BLOCK, FP8_BLOCK])
    weights = [empty(*shape, dtype=dtype) for shape in shapes]
    routing = empty(M, TOP_K, dtype=torch.float32), empty(M, TOP_K, dtype=torch.int32)
    fused_experts(empty(M, HIDDEN), *weights, *routing, quant_config=quantization)


def lora(M, N, K, RANK, ADAPTERS):
    metadata = LoRAKernelMeta.make(ADAPTERS, M, "cuda")
    metadata.prepare_tensors(torch.zeros(M, dtype=torch.int32, device="cuda"))
    batch, low_rank = metadata.meta_args(M, False), empty(1, M, RANK, dtype=torch.float32)
    lora_shrink(empty(M, K), [empty(ADAPTERS, 1, RANK, K)], low_rank, *batch, 1.0)
    lora_expand(low_rank, [empty(ADAPTERS, 1, N, RANK)], empty(M, N), *batch, add_inputs=True)


def sampling(M, VOCABULARY):
    logits, requests = empty(M, VOCABULARY, dtype=torch.float32), empty(M, dtype=torch.int32)
    floats, integers = empty(M, dtype=torch.float32), empty(M, dtype=torch.int64)
    apply_temperature(logits, requests, floats)
    apply_top_k_top_p_triton(logits, k=requests, p=floats)
    gumbel_sample(logits, requests, floats, integers, integers, apply_temperature=False, is_drafting=False)
