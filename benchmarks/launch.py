"""On an H100: the cost of a launch, of an op call, and of the first launches of 24 variants, beside Triton's.

Build benchmarks/launch.yaml and manifests/ops.yaml first, with the same tag. Each figure comes from a fresh process
that has imported torch, Triton and the kernel's module and has made its tensors. The processes start together and then
take turns. Triton's cache is warm.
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
from contextlib import ExitStack
from pathlib import Path

CONFIGS = [
    {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k}
    for m, n, k in itertools.product([16, 32, 64, 128], [32, 64, 128], [32, 64])
]
# Short batches, so that the GPU's queue never fills.
BATCH, BATCHES = range(200), 40
FIRST, LAUNCH, OP = "first launches of 24 variants, ms", "one launch, µs", "one op call, µs"

Figures = dict[str, dict[str, float]]


def microseconds(**batches) -> dict[str, float]:
    """The median cost of one call, for functions that each make a batch of calls. They take turns."""
    import torch

    times: dict[str, list[float]] = {name: [] for name in batches}
    for _ in range(BATCHES):
        for name, batch in batches.items():
            started = time.perf_counter()
            batch()
            times[name].append((time.perf_counter() - started) / len(BATCH))
            torch.cuda.synchronize()
    return {name: statistics.median(own) * 1e6 for name, own in times.items()}


def measure(contender: str, ref: str, store: str) -> Figures:
    sys.path.insert(0, str(Path(__file__).parents[1] / "manifests/kernels"))
    import torch
    from example_gemm import gemm_kernel

    x, w, out = torch.zeros(3, 128, 128, device="cuda", dtype=torch.bfloat16)
    torch.cuda.synchronize()
    input("ready\n")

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
    figures = {FIRST: {contender: (time.perf_counter() - started) * 1e3}}

    if contender == "loader":
        return figures | {LAUNCH: loader_launches(release.kernel("gemm", **CONFIGS[0]), x, w, out)}

    def launches() -> None:
        for _ in BATCH:
            gemm_kernel[(1,)](x, w, out, 128, 128, 32, BLOCK_M=16, BLOCK_N=32, BLOCK_K=32)

    figures[LAUNCH] = microseconds(**{contender: launches})
    return figures | ({OP: op_calls(ref, store)} if contender == "triton" else {})


def loader_launches(kernel, x, w, out) -> dict[str, float]:
    # The floor: the loader's own call of the driver, with the arguments that its first launch left in the buffer.
    ((launcher, *_),) = kernel._devices[0].routes.values()
    fire = launcher.packing()[-1][0][1]

    def launches() -> None:
        for _ in BATCH:
            kernel[(1,)](x, w, out, 128, 128, 32)

    def driver_calls() -> None:
        for _ in BATCH:
            fire(1, 1, 1, 0)

    return microseconds(loader=launches, **{"driver call alone": driver_calls})


def op_calls(ref: str, store: str) -> dict[str, float]:
    """Triton is handed its config, grid and buffer, and checks no shape."""
    import torch
    from example_ops import gemm_a16w16_kernel

    import build_farm

    op = build_farm.open_release("".join(["ops", *ref.partition(":")[1:]]), store).op("gemm_a16w16")
    x, w, out = (torch.zeros(rows, 64, device="cuda", dtype=torch.bfloat16) for rows in (8, 64, 8))

    def launches() -> None:
        for _ in BATCH:
            gemm_a16w16_kernel[(1,)](x, w, None, out, 8, 64, 64, 64, BLOCK_M=16, BLOCK_N=64, BLOCK_K=64)

    def into_a_buffer() -> None:
        for _ in BATCH:
            op(x, w, out=out)

    def allocating() -> None:
        for _ in BATCH:
            op(x, w)

    return microseconds(triton=launches, **{"out form": into_a_buffer, "allocating form": allocating})


def compare(rounds: int) -> None:
    turns = ["triton", "drop-in", "loader"]
    results: dict[str, dict[str, list[float]]] = {}
    with tempfile.TemporaryDirectory() as cache, ExitStack() as stack:
        # With bytecode cached, as it is in an install.
        env = os.environ | {"TRITON_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        commands = ([sys.executable, *sys.orig_argv[1:], "--contender", name] for name in turns * (rounds + 1))
        processes = [stack.enter_context(subprocess.Popen(command, env=env, **pipes)) for command in commands]
        for process in processes:
            stack.callback(process.kill)
        # The first round only warms Triton's cache and the page cache, so it need not wait for quiet.
        warming, timed = processes[: len(turns)], processes[len(turns) :]
        for process in warming:
            read(process, "ready")
            process.stdin.write("\n")
        for process in processes:
            read(process, "{" if process in warming else "ready")
        for process in timed:
            process.stdin.write("\n")
            for figure, values in json.loads(read(process, "{")).items():
                for name, value in values.items():
                    results.setdefault(figure, {}).setdefault(name, []).append(value)
    for figure, values in results.items():
        for name, own in values.items():
            ratio = statistics.median(values["triton"]) / statistics.median(own)
            print(f"{figure}: {name} {statistics.median(own):.1f} ({min(own):.1f} to {max(own):.1f}), {ratio:.2f}x")


def read(process: subprocess.Popen, start: str) -> str:
    for line in process.stdout:
        if line.startswith(start):
            return line
    sys.exit(f"the contender {process.args[-1]} failed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ref", nargs="?", default="launch")
    parser.add_argument("--store", default="artifacts")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contender:
        print(json.dumps(measure(options.contender, options.ref, options.store)), flush=True)
        sys.stdin.read()  # Closing its context now would disturb the next contender.
    else:
        compare(options.rounds)
