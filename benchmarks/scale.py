"""Plan, rebuild, open and lookup at 2,000 and 100,000 variants.

The kernels, their tables, the plan and the store are real. In the first build, random bytes take the compiler's place.
"""

import argparse
import itertools
import json
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.measuring import output_of, run, spread

KERNEL = """
@triton.jit
def k{0}(x, n, A: tl.constexpr):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(x + at, A * tl.load(x + at, mask=at < n) + {0}, mask=at < n)
"""
ENTRY = """\
- name: k{0}
  kernel: many:k{0}
  signature: {{x: "*fp32:16:small", n: i32}}
  tables: tables/k{0}.csv
"""


class Project:
    """Kernels in one module, each with an entry and a tuned table."""

    def __init__(self, folder: Path, variants: int, rows: int) -> None:
        self.folder, self._variants, self._rows = folder, variants, min(rows, variants)
        self._fresh = itertools.count(10**6)
        numbers = range(variants // self._rows)
        (folder / "tables").mkdir(parents=True)
        imports = "import triton\nimport triton.language as tl\n"
        (folder / "many.py").write_text(imports + "".join(map(KERNEL.format, numbers)))
        top = "version: 1\nname: many\ntargets: [gfx942]\npython_path: [.]\nkernels:\n"
        (folder / "many.yaml").write_text(top + "".join(map(ENTRY.format, numbers)))
        for number in numbers:
            self._write_table(number, 1)

    def step(self, name: str) -> tuple[float, float]:
        """The seconds and the peak MiB of one of STEPS, in a process of its own."""
        memory = self.folder / (f"memory-{next(self._fresh)}" if name == "plan" else "memory")
        seconds, peak = run("benchmarks.scale", "--step", name, self.folder, XDG_CACHE_HOME=memory)
        return seconds, peak

    def rebuild(self, *, edited: bool) -> tuple[float, None]:
        """Time the whole command."""
        if edited:
            self._write_table(0, next(self._fresh))
        command = ("build", self.folder / "many.yaml", "--store", self.folder / "store")
        started = time.perf_counter()
        # If an installed file changes meanwhile, every synthetic variant is compiled, which takes hours.
        printed = output_of(
            "build_farm", *command, timeout=60 + self._variants / 1000, XDG_CACHE_HOME=self.folder / "memory"
        )
        seconds = time.perf_counter() - started
        if f": {edited:d} built, {self._variants - edited:,} cached, 0 failed" not in printed:
            raise SystemExit(f"the build did other work than expected:\n{printed}")
        return seconds, None

    def _write_table(self, number: int, first: int) -> None:
        rows = "".join(f"{row},{row}\n" for row in range(2, self._rows + 1))
        (self.folder / f"tables/k{number}.csv").write_text(f"M,A\n1,{first}\n{rows}")


def fill(folder: Path) -> None:
    from msgspec.structs import replace

    from build_farm.builder import runner
    from build_farm.model.encoding import digest_of

    def synthetic(pool: Any, limits: Any, tasks: Sequence[runner.Task], store: runner.Store) -> Iterator[Any]:
        """One real compile gives the launch, and the files that a front end reads."""
        real = runner.Slot(pool, limits).run(*tasks[0])
        reported = set()
        for index, (_, job) in enumerate(tasks):
            code = random.Random(index).randbytes(400).ljust(5000, b"\0")
            built = replace(real.outcome, digest=digest_of(code), size=len(code), ir_digest=digest_of(code[:9])[-32:])
            inputs = {} if job.scope in reported else real.inputs
            reported.add(job.scope)
            yield index, store(index, replace(real, outcome=built, code=code, inputs=inputs))

    runner.run_locally = synthetic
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
    shard = catalog.shard(next(ref for ref in catalog.root.shards if "k0" in ref.entries))
    catalog.code(next(v for v in shard.variants if v.origins[0].config["A"] == 50).built, "gfx942")
    return time.perf_counter() - started


STEPS: dict[str, Callable[[Path], float | None]] = {
    "first build": fill,
    "plan": lambda folder: command(folder, "plan"),
    "open and lookup": look_up,
}


def measure(sizes: list[int], rows: int, rounds: int) -> None:
    work: list[tuple[str, Callable[[Project], tuple[float, float | None]], int]] = [
        ("first build", lambda project: project.step("first build"), 1),
        ("plan, with an empty local cache", lambda project: project.step("plan"), 1),
        ("nothing changed", lambda project: project.rebuild(edited=False), rounds),
        ("one row changed", lambda project: project.rebuild(edited=True), rounds),
        ("open and lookup", lambda project: project.step("open and lookup"), rounds),
    ]
    with TemporaryDirectory() as scratch:
        projects = [Project(Path(scratch, str(size)), size, rows) for size in sizes]
        for title, step, count in work:
            by_size = list(zip(*([step(project) for project in projects] for _ in range(count)), strict=True))
            cells, medians = [], []
            for size, results in zip(sizes, by_size, strict=True):
                seconds, peaks = zip(*results, strict=True)
                medians.append(statistics.median(seconds))
                cells.append(f"{size:,}: {spread(list(seconds))}" + (f", {max(peaks):.0f} MiB" if peaks[0] else ""))
            print(f"{title}: {'; '.join(cells)}; last to first {medians[-1] / medians[0]:.1f}x", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--sizes", type=int, nargs="+", default=[2_000, 100_000])
    parser.add_argument("--rows", type=int, default=100, help="of each kernel's table")
    parser.add_argument("--step", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step:
        begun = time.perf_counter()
        own = STEPS[options.step[0]](Path(options.step[1]))
        # Not `getrusage`, whose peak is inherited from the parent.
        peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 2**10
        print(json.dumps([own or time.perf_counter() - begun, peak]))
    else:
        measure(options.sizes, options.rows, options.rounds)
