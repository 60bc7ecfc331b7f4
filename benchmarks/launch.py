"""On an sm_90 GPU: the cost of a launch and of an op call, and of the first launches of 24 variants.

Build benchmarks/launch.yaml and manifests/ops.yaml first, with the same tag. Each figure comes from a fresh process
that has imported torch and made its tensors. The processes start together and then take turns. Triton's cache is warm.
"""

import argparse
import ctypes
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
BATCH, BATCHES = 200, 40
FIRST = "first launches of 24 variants, ms"
PARTS = ("importing and opening", "the first variant", "the other 23")
IN_PYTHON = ", executor in Python"
CONTENDERS = ["triton", "run", f"run{IN_PYTHON}", "loader", f"loader{IN_PYTHON}"]
C_LOOP = """
void loop(int (*launch)(void *, void *, void *, void *), void *config, void *function, void *parameters, int count) {
  while (count--) if (launch(config, function, parameters, 0)) __builtin_trap();
}
"""

# By figure and contender. A figure's first contender is its baseline.
Figures = dict[str, dict[str, float]]


def microseconds(batches) -> dict[str, float]:
    """The median cost of one call, for functions that each make a batch of calls. They take turns."""
    import torch

    times: dict[str, list[float]] = {name: [] for name in batches}
    for _ in range(BATCHES):
        for name, batch in batches.items():
            started = time.perf_counter()
            batch()
            times[name].append((time.perf_counter() - started) / BATCH)
            torch.cuda.synchronize()
    return {name: statistics.median(own) * 1e6 for name, own in times.items()}


def measure(contender: str, ref: str, store: str) -> Figures:
    sys.path.insert(0, str(Path(__file__).parents[1] / "manifests/kernels"))
    import torch
    from example_gemm import gemm_kernel

    from benchmarks import launched

    x, w, out = torch.zeros(3, 128, 128, device="cuda", dtype=torch.bfloat16)
    torch.cuda.synchronize()
    input("ready\n")

    started, way = time.perf_counter(), contender.removesuffix(IN_PYTHON)
    if way != "triton":
        import build_farm
    if way == "run":  # `run` does the same when the program imports Triton, where no clock would see it.
        build_farm.activate(ref, store, exact=True)
    if way == "loader":
        release = build_farm.open_release(ref, store)
    marks = [started, time.perf_counter()]
    for config in CONFIGS:
        if way == "loader":
            release.kernel("gemm", **config)[(1,)](x, w, out, 128, 128, 32)
        else:
            gemm_kernel[(1,)](x, w, out, 128, 128, 32, **config)
        marks += [time.perf_counter()] if config is CONFIGS[0] else []
    torch.cuda.synchronize()
    marks.append(time.perf_counter())
    figures = {FIRST: {way: (marks[-1] - started) * 1e3}}
    for part, (start, end) in zip(PARTS, itertools.pairwise(marks), strict=True):
        figures[f"of which {part}, ms"] = {way: (end - start) * 1e3}

    if way == "loader":
        return figures | loader_launches(release, contender) | op_calls(ref, store, contender.removeprefix(way))
    times = microseconds(launched.batches(BATCH))
    return figures | {f"one launch, {name}, µs": {contender: value} for name, value in times.items()}


def c_loop(executor, addresses):
    """Return a batch of the driver's calls alone, for the launch that an executor has a plan for."""
    ((plan, _),) = executor.plans
    call = plan.call.holding({plan.call.offsets.index(offset): addresses[at] for at, _, offset in plan.slots})
    memory, _, parameters = call.new_buffer()
    memory[:12].cast("I")[:] = memoryview((ctypes.c_uint * 3)(*(plan.grid or (1, 1, 1)))).cast("B").cast("I")
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", f"{folder}/loop.so"]
        subprocess.run(command, input=C_LOOP, text=True, check=True)
        loop = ctypes.CDLL(f"{folder}/loop.so").loop
    config = (ctypes.c_char * len(memory)).from_buffer(memory)
    return lambda: loop(ctypes.c_void_p(call.entry_point), config, ctypes.c_void_p(call.function), parameters, BATCH)


def loader_launches(release, contender: str) -> Figures:
    import torch

    kernel, (x, out) = release.kernel("small:small"), torch.zeros(2, 4096, device="cuda")

    def launches() -> None:
        for _ in range(BATCH):
            kernel[(1,)](x, out, 64)

    launches()
    floor = c_loop(kernel._plans.executor, [x.data_ptr(), out.data_ptr(), 64])
    return {"one launch through the loader, µs": microseconds({"C loop": floor, contender: launches})}


def op_calls(ref: str, store: str, suffix: str) -> Figures:
    import torch

    import build_farm

    op = build_farm.open_release("".join(["ops", *ref.partition(":")[1:]]), store).op("gemm_a16w16")
    x, w, out = (torch.zeros(rows, 64, device="cuda", dtype=torch.bfloat16) for rows in (8, 64, 8))

    def into_a_buffer() -> None:
        for _ in range(BATCH):
            op(x, w, out=out)

    def allocating() -> None:
        for _ in range(BATCH):
            op(x, w)

    into_a_buffer()
    floor = c_loop(op._plans.executor, [tensor.data_ptr() for tensor in (x, w, out)])
    batches = {"C loop": floor, f"out form{suffix}": into_a_buffer, f"allocating form{suffix}": allocating}
    return {"one op call, µs": microseconds(batches)}


def compare(rounds: int) -> None:
    results: dict[str, dict[str, list[float]]] = {}
    with tempfile.TemporaryDirectory() as cache, ExitStack() as stack:
        # With bytecode cached, as it is in an install.
        env = os.environ | {"TRITON_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        processes = []
        for name in CONTENDERS * (rounds + 1):
            command = [sys.executable, *sys.orig_argv[1:], "--contender", name]
            executor = {"BUILD_FARM_EXECUTOR": "python" if name.endswith(IN_PYTHON) else ""}
            processes.append(stack.enter_context(subprocess.Popen(command, env=env | executor, **pipes)))
            stack.callback(processes[-1].kill)
        # The first round only warms Triton's cache and the page cache, so it need not wait for quiet.
        warming, timed = processes[: len(CONTENDERS)], processes[len(CONTENDERS) :]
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
        baseline = statistics.median(next(iter(values.values())))
        for name, own in values.items():
            median = statistics.median(own)
            ratio = f"{median / baseline:.2f}x the time" if "C loop" in values else f"{baseline / median:.2f}x faster"
            print(f"{figure}: {name} {median:.2f} ({min(own):.2f} to {max(own):.2f}), {ratio}")


def read(process: subprocess.Popen, start: str) -> str:
    for line in process.stdout:
        if line.startswith(start):
            return line
    sys.exit(f"the contender {process.args[-1]} failed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ref", nargs="?", default="launch")
    parser.add_argument("--store", default="artifacts")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contender:
        print(json.dumps(measure(options.contender, options.ref, options.store)), flush=True)
        sys.stdin.read()  # Closing its context now would disturb the next contender.
    else:
        compare(options.rounds)
