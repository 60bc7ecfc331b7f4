"""Calls SGLang's host functions with the tensors that its Triton back ends pass them, for sglang.yaml."""

import torch
from sglang.kernels.jit.utils import is_arch_support_pdl
from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd
from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd
from sglang.kernels.ops.lora.dense.chunked_sgmv_expand import chunked_sgmv_lora_expand_forward
from sglang.kernels.ops.lora.dense.chunked_sgmv_shrink import chunked_sgmv_lora_shrink_forward
from sglang.kernels.ops.quantization.fp8_kernel import fp8_dtype
from sglang.kernels.ops.sampling.murmur_hash import murmur_hash32
from sglang.kernels.ops.sampling.renorm import top_k_renorm_prob, top_p_renorm_prob
from sglang.kernels.ops.sampling.softmax_triton import temperature_softmax
from sglang.srt.layers.moe.moe_runner import MoeRunnerConfig
from sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe import fused_experts
from sglang.srt.lora.utils import LoRABatchInfo
from sglang.srt.runtime_context import get_context
from sglang.srt.utils import is_cuda, is_hip

FP8_BLOCK = 128
LORA_CHUNK = 16

if not (is_hip() if torch.version.hip else is_cuda()):
    raise RuntimeError("SGLang did not detect the target's platform")

# Host code reads the server's flags. Pass yours here, such as `enable_deterministic_inference=True`.
get_context().override_server_args().install()


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda")


def extend_attention(REQUESTS, QUERY, PREFIX, HEADS, KV_HEADS, HEAD_SIZE, SLOTS):
    tokens = REQUESTS * QUERY
    query, new = empty(tokens, HEADS, HEAD_SIZE), empty(tokens, KV_HEADS, HEAD_SIZE)
    cache = empty(SLOTS, KV_HEADS, HEAD_SIZE)
    extend_attention_fwd(
        *(query, new, new, torch.empty_like(query), cache, cache),
        qo_indptr=empty(REQUESTS + 1, dtype=torch.int64),
        kv_indptr=empty(REQUESTS + 1, dtype=torch.int32),
        kv_indices=empty(REQUESTS * PREFIX, dtype=torch.int64),
        custom_mask=None,
        is_causal=True,
        mask_indptr=None,
        max_len_extend=QUERY,
        k_scale=1.0,
        v_scale=1.0,
        extend_seq_lens_cpu=[QUERY] * REQUESTS,
    )


def decode_attention(REQUESTS, SPLITS, HEADS, KV_HEADS, HEAD_SIZE, SLOTS):
    query, cache = empty(REQUESTS, HEADS, HEAD_SIZE), empty(SLOTS, KV_HEADS, HEAD_SIZE)
    decode_attention_fwd(
        *(query, cache, cache, torch.empty_like(query)),
        kv_indptr=empty(REQUESTS + 1, dtype=torch.int32),
        kv_indices=empty(SLOTS, dtype=torch.int64),
        attn_logits=empty(REQUESTS, HEADS, SPLITS, HEAD_SIZE, dtype=torch.float32),
        attn_lse=empty(REQUESTS, HEADS, SPLITS, dtype=torch.float32),
        num_kv_splits=empty(REQUESTS, dtype=torch.int32),
        max_kv_splits=SPLITS,
        sm_scale=HEAD_SIZE**-0.5,
        k_scale=1.0,
        v_scale=1.0,
        use_pdl=is_cuda() and is_arch_support_pdl(),
    )


def moe(M, HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, DTYPE):
    shapes = (EXPERTS, 2 * INTERMEDIATE, HIDDEN), (EXPERTS, HIDDEN, INTERMEDIATE)
    dtype, quantization = torch.bfloat16, {}
    if DTYPE == "fp8":
        up, down = (empty(E, N // FP8_BLOCK, K // FP8_BLOCK, dtype=torch.float32) for E, N, K in shapes)
        dtype = fp8_dtype
        quantization = {"use_fp8_w8a8": True, "w1_scale": up, "w2_scale": down, "block_shape": [FP8_BLOCK] * 2}
    weights = [empty(*shape, dtype=dtype) for shape in shapes]
    routing = empty(M, TOP_K, dtype=torch.float32), empty(M, TOP_K, dtype=torch.int32), None
    config = MoeRunnerConfig(num_experts=EXPERTS, num_local_experts=EXPERTS)
    fused_experts(empty(M, HIDDEN), *weights, routing, config, **quantization)


def lora(M, N, K, RANK, ADAPTERS):
    chunks = -(-M // LORA_CHUNK)
    batch = LoRABatchInfo(
        use_cuda_graph=False,
        bs=M,
        num_segments=chunks,
        seg_indptr=empty(chunks + 1, dtype=torch.int32),
        weight_indices=empty(chunks, dtype=torch.int32),
        lora_ranks=empty(ADAPTERS, dtype=torch.int32),
        scalings=empty(ADAPTERS, dtype=torch.float32),
        max_len=LORA_CHUNK,
        seg_lens=None,
        permutation=empty(M, dtype=torch.int32),
    )
    low_rank = chunked_sgmv_lora_shrink_forward(empty(M, K), empty(ADAPTERS, RANK, K), batch, num_slices=1)
    offsets = torch.tensor([0, N], dtype=torch.int32)
    chunked_sgmv_lora_expand_forward(low_rank, empty(ADAPTERS, N, RANK), batch, offsets.cuda(), N, empty(M, N), offsets)


def sampling(M, VOCABULARY):
    murmur_hash32(empty(M, dtype=torch.uint64), empty(M, dtype=torch.int64), empty(VOCABULARY, dtype=torch.int64))
    if is_hip():  # On NVIDIA GPUs these steps use FlashInfer or C++.
        logits, temperatures = empty(M, VOCABULARY, dtype=torch.float32), empty(M, 1, dtype=torch.float32)
        probabilities = top_k_renorm_prob(temperature_softmax(logits, temperatures), empty(M, dtype=torch.int32))
        top_p_renorm_prob(probabilities, empty(M, dtype=torch.float32))
