"""Plan, no-op build, open and lookup at 10,000 and 100,000 variants.

The kernels, the plan and the store are real. The code objects are synthetic: random bytes take the compiler's place.
"""

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.measuring import run, spread

VARIANTS_PER_KERNEL = 100
KERNEL = """
@triton.jit
def k{0}(x, n, A: tl.constexpr):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(x + at, A * tl.load(x + at, mask=at < n) + {0}, mask=at < n)
"""


def write_project(folder: Path, variants: int) -> None:
    numbers = range(variants // VARIANTS_PER_KERNEL)
    (folder / "many.py").write_text(
        "import triton\nimport triton.language as tl\n" + "".join(map(KERNEL.format, numbers))
    )
    common = {
        "signature": {"x": "*fp32:16:small", "n": "i32"},
        "matrix": {"A": list(range(2, 2 + VARIANTS_PER_KERNEL))},
    }
    entries = [{"name": f"k{number}", "kernel": f"many:k{number}"} | common for number in numbers]
    top = {"version": 1, "name": "many", "targets": ["gfx942"], "python_path": ["."], "kernels": entries}
    (folder / "many.yaml").write_text(json.dumps(top))


def fill(folder: Path) -> None:
    from build_farm.builder import runner
    from build_farm.model.abi import TypedLaunch
    from build_farm.model.encoding import digest_of
    from build_farm.model.variants import Built, Resources

    def synthetic(pool: object, limits: object, jobs: runner.Jobs, keep: runner.Keep) -> Iterator[Any]:
        for index in range(len(jobs)):
            code = random.Random(index).randbytes(400).ljust(5000, b"\0")
            built = Built(
                digest_of(code), len(code), TypedLaunch("k", 256, 0, (0, 8, 16, 24)), Resources(0, 256, 8, 0, 0)
            )
            yield index, keep(index, runner.Attempt(built, code)), 0.0

    runner.run_jobs = synthetic
    command(folder, "build", "--store", str(folder / "store"))


def command(folder: Path, name: str, *flags: str) -> None:
    from build_farm.cli import commands

    if commands.main([name, str(folder / "many.yaml"), "--json", *flags], standalone_mode=False):
        raise SystemExit(1)


def look_up(folder: Path) -> float:
    """All that a first launch does but call the driver: open, find a kernel's variant, read and check its code."""
    from build_farm.runtime.catalog import Catalog

    started = time.perf_counter()
    catalog = Catalog("many", folder / "store")
    shard = catalog.shard(next(ref for ref in catalog.root.shards if "k57" in ref.entries))
    catalog.code(next(v for v in shard.variants if v.origins[0].config["A"] == 50).built, "gfx942")
    return time.perf_counter() - started


STEPS: dict[str, Callable[[Path], float | None]] = {
    "first build": fill,
    "plan": lambda folder: command(folder, "plan"),
    "no-op build": lambda folder: command(folder, "build", "--store", str(folder / "store")),
    "open and lookup": look_up,
}


def measure(sizes: list[int], rounds: int) -> None:
    with TemporaryDirectory() as scratch:
        folders = {size: Path(scratch, str(size)) for size in sizes}
        for size, folder in folders.items():
            folder.mkdir()
            write_project(folder, size)
        for step in STEPS:
            results: dict[int, list[list[float]]] = {size: [] for size in sizes}
            for number in range({"first build": 1, "open and lookup": 5 * rounds}.get(step, rounds)):
                for size, folder in folders.items():
                    # A plan is of a machine that remembers nothing.
                    memory = folder / (f"memory-{number}" if step == "plan" else "memory")
                    results[size].append(run("benchmarks.scale", "--step", step, folder, XDG_CACHE_HOME=memory))
            medians = [statistics.median(seconds for seconds, _ in own) for own in results.values()]
            cells = (
                f"{size:,}: {spread([seconds for seconds, _ in own])}, {max(peak for _, peak in own):.0f} MiB"
                for size, own in results.items()
            )
            print(f"{step}: {'; '.join(cells)}; last to first {medians[-1] / medians[0]:.1f}x", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--step", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step:
        begun = time.perf_counter()
        own = STEPS[options.step[0]](Path(options.step[1]))
        # Not `getrusage`, whose peak is inherited from the parent.
        peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 2**10
        print(json.dumps([own or time.perf_counter() - begun, peak]))
    else:
        measure(options.sizes, options.rounds)
