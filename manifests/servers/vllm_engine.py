"""Starts vLLM's engine with random weights, for vllm.yaml. It is also a program for `record` and `check`."""

import sys

from transformers import AutoConfig
from vllm import LLM, ModelRegistry


def start(model, **options):
    """The engine profiles the model, warms up its kernels and captures its graphs."""
    for name in AutoConfig.from_pretrained(model).architectures:
        # Otherwise vLLM inspects the class in a child process, which a call entry does not trace.
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    LLM(
        model,
        load_format="dummy",
        skip_tokenizer_init=True,
        attention_backend="TRITON_ATTN",
        moe_backend="triton",
        **options,
    )


if __name__ == "__main__":
    start(sys.argv[1])
