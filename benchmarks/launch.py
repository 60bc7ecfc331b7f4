"""On an H100: the cost of a launch, and of the first launches of 24 variants, beside Triton with a warm cache.

Build benchmarks/launch.yaml first. Each figure comes from a fresh process that has imported torch, Triton and the
kernel's module and has made its tensors, and the contenders take turns.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFIGS = [
    {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k}
    for m, n, k in itertools.product([16, 32, 64, 128], [32, 64, 128], [32, 64])
]
BATCH, BATCHES = 200, 50


def measure(contender: str, ref: str, store: str) -> dict[str, float]:
    sys.path.insert(0, str(Path(__file__).parents[1] / "manifests/kernels"))
    import torch
    from example_gemm import gemm_kernel

    x, w, out = torch.zeros(3, 128, 128, device="cuda", dtype=torch.bfloat16)
    torch.cuda.synchronize()

    started = time.perf_counter()
    if contender != "triton":
        import build_farm
    if contender == "drop-in":
        build_farm.activate(ref, store, exact=True)
    if contender == "loader":
        release = build_farm.open_release(ref, store)
    for config in CONFIGS:
        if contender == "loader":
            release.kernel("gemm", **config)[(1,)](x, w, out, 128, 128, 32)
        else:
            gemm_kernel[(1,)](x, w, out, 128, 128, 32, **config)
    torch.cuda.synchronize()
    first = time.perf_counter() - started

    kernel, config = (release.kernel("gemm", **CONFIGS[0]), {}) if contender == "loader" else (gemm_kernel, CONFIGS[0])
    batches = []
    for _ in range(BATCHES):  # Short batches, so that the GPU's queue never fills.
        started = time.perf_counter()
        for _ in range(BATCH):
            kernel[(1,)](x, w, out, 128, 128, 32, **config)
        batches.append((time.perf_counter() - started) / BATCH)
        torch.cuda.synchronize()
    return {"first launches of 24 variants, ms": first * 1e3, "one launch, µs": statistics.median(batches) * 1e6}


def compare(ref: str, store: str, rounds: int) -> None:
    results: dict[str, list[dict[str, float]]] = {"triton": [], "drop-in": [], "loader": []}
    with tempfile.TemporaryDirectory() as cache:
        for contender in list(results) * (rounds + 1):
            command = [sys.executable, "-m", "benchmarks.launch", ref, "--store", store, "--contender", contender]
            # With bytecode cached, as it is in an install.
            env = os.environ | {"TRITON_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}
            output = subprocess.check_output(command, env=env)
            results[contender].append(json.loads(output))
    for figure in results["triton"][0]:
        # The first round only warms Triton's cache and the page cache.
        values = {name: [run[figure] for run in runs[1:]] for name, runs in results.items()}
        for name, own in values.items():
            ratio = statistics.median(values["triton"]) / statistics.median(own)
            print(f"{figure}: {name} {statistics.median(own):.1f} ({min(own):.1f} to {max(own):.1f}), {ratio:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ref", nargs="?", default="launch")
    parser.add_argument("--store", default="artifacts")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contender:
        print(json.dumps(measure(options.contender, options.ref, options.store)))
    else:
        compare(options.ref, options.store, options.rounds)
