"""Tracing beside the bare host calls, its use of the cores, and its memory as the shapes grow.

The bare calls run in one process on meta tensors, through Triton's own launch path, up to where it would compile.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.workloads import PYTHON_PATH

CALLS = {
    "example_deepseek:projection": ["i8[M, 7168]", "i8[2112, 7168]", "fp32[M]", "fp32[2112]"],
    "liger_kernel.ops:LigerLayerNormFunction.apply": ["bf16[M, 1024]", "bf16[1024]", "bf16[1024]", 1e-6],
}


def bare(place: str, count: int) -> None:
    import pkgutil

    import torch
    import triton

    from build_farm.model.targets import TARGETS
    from build_farm.toolchains.triton.virtual.virtual_driver import emulate
    from build_farm.trace.gpu.products import Gpu

    emulate(Gpu(TARGETS["sm_90"]))
    triton.JITFunction._do_compile = lambda *arguments: None
    triton.JITFunction._pack_args = lambda *arguments: (None,) * 4  # A warm JIT would not get this far.
    function = pkgutil.resolve_name(place)
    dtypes = {"i8": torch.int8, "fp32": torch.float32, "bf16": torch.bfloat16}
    specs = [
        (dtypes[item.partition("[")[0]], json.loads(item[item.index("[") :].replace("M", "0")))
        if isinstance(item, str)
        else (None, item)
        for item in CALLS[place]
    ]
    for M in range(1, count + 1):
        function(*(torch.empty([n or M for n in s], dtype=d, device="meta") if d else s for d, s in specs))


def run(command: list[str], cores: int, env: dict[str, str]) -> tuple[float, float]:
    """Seconds, and the largest resident set of any of its processes, in MiB."""
    allowed, peak, started = sorted(os.sched_getaffinity(0))[:cores], 0, time.perf_counter()
    process = psutil.Popen(
        command, env=os.environ | env, stdout=subprocess.DEVNULL, preexec_fn=lambda: os.sched_setaffinity(0, allowed)
    )
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, *(p.memory_info().rss for p in [process, *process.children(recursive=True)]))
        time.sleep(0.05)
    if process.returncode:
        sys.exit(f"{command} failed")
    return time.perf_counter() - started, peak / 2**20


def ours(place: str, count: int, cores: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        entry = {"name": "call", "call": place, "args": CALLS[place], "shapes": {"M": f"1..{count}"}}
        top = {"version": 1, "name": "bench", "targets": ["sm_90"], "python_path": PYTHON_PATH, "kernels": [entry]}
        Path(folder, "bench.yaml").write_text(json.dumps(top))
        return run([sys.executable, "-m", "build_farm", "plan", folder], cores, {"XDG_CACHE_HOME": folder})


def compare(place: str, count: int, rounds: int) -> None:
    def theirs(count: int) -> float:
        path = os.pathsep.join([*PYTHON_PATH, os.environ.get("PYTHONPATH", "")])
        return run([sys.executable, "-m", "benchmarks.trace", "--bare", place, str(count)], 1, {"PYTHONPATH": path})[0]

    cores = len(os.sched_getaffinity(0))
    runs = [(theirs(count), *ours(place, count, 1), ours(place, count, cores)[0]) for _ in range(rounds)]
    plain, traced, memory, spread = (statistics.median(column) for column in zip(*runs, strict=True))
    print(f"{place}, {count:,} shapes, start-up included:")
    print(f"  one core: bare {plain:.1f} s, traced {traced:.1f} s: {traced / plain:.2f}x the cost")
    print(f"  {cores} cores: {spread:.1f} s, {traced / spread:.2f}x as fast as one")
    print(
        f"  largest process: {memory:.0f} MiB, {memory / ours(place, count // 100, 1)[1]:.2f}x that at 1% of the shapes"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--shapes", type=int, default=100_000)
    parser.add_argument("--bare", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.bare:
        bare(options.bare[0], int(options.bare[1]))
    else:
        for place in CALLS:
            compare(place, options.shapes, options.rounds)
