"""On an sm_90 GPU: eager decoding at batch 1 of a Qwen3-Next with liger-kernel and fla-core, under the JIT and `run`.

It needs transformers and fla-core. The warm start, the recording and so the release all take the cold start's autotune
winners, which fla-core keeps in Triton's cache. Each figure is from a fresh process.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROMPT, TOKENS, REPEATS = 128, 128, 3


def measure(started: float, repeats: int) -> dict[str, float]:
    import torch

    from benchmarks.generate import make_model

    model, prompt = make_model("both", "small", "cuda"), torch.arange(3, 3 + PROMPT, device="cuda")[None]

    def seconds(tokens: int) -> float:
        torch.cuda.synchronize()
        before, options = time.time(), {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
        model.generate(prompt, attention_mask=torch.ones_like(prompt), **options).tolist()
        return time.time() - before

    figures = {"first token from the request, s": seconds(1), "first token from the start, s": time.time() - started}
    seconds(2)
    rates = [TOKENS / (seconds(TOKENS + 1) - seconds(1)) for _ in range(repeats)]
    return figures | ({"tokens per second": statistics.median(rates)} if rates else {})


def compare(rounds: int) -> None:
    results: dict[str, dict[str, list[float]]] = {}
    with tempfile.TemporaryDirectory() as folder:
        farm, manifest = [sys.executable, "-m", "build_farm"], Path(folder, "decode.yaml")
        manifest.write_text("version: 1\nname: decode\nkernels: [{name: seen, recording: seen, generalize: false}]")
        env = os.environ | {"BUILD_FARM_STORE": f"{folder}/store", "TRITON_CACHE_DIR": f"{folder}/cache"}

        def start(name: str, *prefix: str, repeats: int = REPEATS, **more: str) -> None:
            command = [*prefix, sys.executable, "-m", "benchmarks.decode", "--measure", str(time.time()), str(repeats)]
            said = subprocess.run(command, env=env | more, check=True, stdout=subprocess.PIPE, text=True).stdout
            figures = json.loads(said.splitlines()[-1]) if name else {}
            print(name or "recorded", figures, flush=True)
            for figure, value in figures.items():
                results.setdefault(figure, {}).setdefault(name, []).append(value)

        start("cold", repeats=0)
        start("", *farm, "record", "--to", f"{folder}/seen", "--", repeats=0)
        subprocess.run([*farm, "build", manifest], env=env, check=True)
        for _ in range(rounds):
            start("warm cache")
            served = [*farm, "run", "decode", "--exact", "--no-autotune", "--"]
            start("run", *served, TRITON_CACHE_DIR=f"{folder}/empty", CC="/nowhere")
    for figure, values in results.items():
        for name, own in values.items():
            ratio = statistics.median(own) / statistics.median(values["warm cache"])
            print(
                f"{figure}: {name} {statistics.median(own):.2f} ({min(own):.2f} to {max(own):.2f}), {ratio:.2f}x warm"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(float(options.measure[0]), int(options.measure[1]))))
    else:
        compare(options.rounds)
