"""A transformers Llama with random weights and liger-kernel's RMSNorm and SwiGLU, under torch.compile.

`benchmarks.torch_compile` runs it as a program. It prints its times, its tokens, and a hash of its logits.
"""

import argparse
import hashlib
import json
import time
from pathlib import Path

import torch
import transformers
from liger_kernel.ops import LigerSiLUMulFunction
from liger_kernel.transformers import LigerRMSNorm
from transformers.models.llama import modeling_llama

# Layers and width.
SIZES = {"small": (2, 512), "large": (8, 2048)}
PROMPT, NEW_TOKENS = 128, 8


def swiglu(mlp, x):
    """liger-kernel's own MLP goes through a dispatcher that breaks the graph."""
    return mlp.down_proj(LigerSiLUMulFunction.apply(mlp.gate_proj(x), mlp.up_proj(x)))


def make_model(size, device):
    modeling_llama.LlamaRMSNorm, modeling_llama.LlamaMLP.forward = LigerRMSNorm, swiglu
    layers, width = SIZES[size]
    config = transformers.LlamaConfig(
        hidden_size=width, intermediate_size=4 * width, num_hidden_layers=layers, num_attention_heads=width // 128
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    cache = transformers.StaticCache(config, max_cache_len=2 * PROMPT)
    cache.early_initialization(1, config.num_key_value_heads, config.head_dim, torch.bfloat16, torch.device(device))
    return model, cache


def step(model, cache, tokens):
    return model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1).logits


@torch.no_grad()
def generate(compiled, model, cache):
    """Yield the logits of each new token."""
    tokens = torch.arange(3, 3 + PROMPT, device=model.device)[None]
    for _ in range(NEW_TOKENS):
        logits = compiled(model, cache, tokens)
        tokens = logits.argmax(-1)
        yield logits.cpu()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("--mode", default="default")
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--load-artifacts", type=Path)
    parser.add_argument("--save-artifacts", type=Path)
    options = parser.parse_args()

    model, cache = make_model(options.size, options.device)
    marks = {"model": time.time()}
    if options.load_artifacts:
        torch.compiler.load_cache_artifacts(options.load_artifacts.read_bytes())
    steps = generate(torch.compile(step, mode=options.mode, dynamic=options.dynamic), model, cache)
    logits = [next(steps)]
    marks["first token"] = time.time()
    phases = {name: sum(times) for name, times in torch._dynamo.utils.compilation_time_metrics.items()}
    logits += steps
    marks["last token"] = time.time()
    if options.save_artifacts:
        options.save_artifacts.write_bytes(torch.compiler.save_cache_artifacts()[0])
    results = {
        "tokens": [int(item.argmax()) for item in logits],
        "logits": hashlib.sha256(torch.cat(logits).view(torch.uint8).numpy().tobytes()).hexdigest(),
    }
    counters = {name: torch._dynamo.utils.counters[name] for name in ("inductor", "aot_autograd")}
    print(json.dumps({"marks": marks, "phases": phases, "results": results, "counters": counters}))


if __name__ == "__main__":
    main()
