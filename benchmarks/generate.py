"""Transformers models with random weights, through `generate`. `benchmarks.record` runs this as a program.

    python -m benchmarks.generate {llama,qwen3-next,both} {small,large} {cuda,meta}

On `meta` it only builds the model. Qwen3-Next needs fla-core, and `both` gives it liger-kernel's norms too.
"""

import sys

import torch
import transformers

# `large` has 16 times the weights.
WIDTHS = {"small": 1024, "large": 4096}
LAYERS = 4


def llama(width):
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama()
    return transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=LAYERS,
        num_attention_heads=width // 128,
        vocab_size=8 * width,
    )


def qwen3_next(width):
    import fla.ops.gated_delta_rule  # noqa: F401  Without it transformers would fall back to plain torch.

    return transformers.Qwen3NextConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        moe_intermediate_size=width // 2,
        shared_expert_intermediate_size=width // 2,
        num_hidden_layers=LAYERS,
        num_experts=8,
        num_experts_per_tok=2,
        vocab_size=8 * width,
    )


def both(width):
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3_next

    apply_liger_kernel_to_qwen3_next(fused_linear_cross_entropy=False, swiglu=False)
    return qwen3_next(width)


def make_model(name, size, device):
    config = {"llama": llama, "qwen3-next": qwen3_next, "both": both}[name](WIDTHS[size])
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def main(name, size, device):
    model = make_model(name, size, device)
    for batch, length in ((1, 17), (2, 128)) if device == "cuda" else ():
        prompt = torch.arange(3, 3 + batch * length, device=device).view(batch, length)
        tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=4, do_sample=False)
        print(name, tuple(tokens.shape))


if __name__ == "__main__":
    main(*sys.argv[1:])
