"""Cold builds and rebuilds beside the alternatives. Every contender's code objects must be the same."""

import argparse
import itertools
import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks import workloads
from benchmarks.contenders import Builders
from benchmarks.measuring import contest, spread, timed
from benchmarks.workloads import ROOT, Workload
from build_farm.workers.machine import usable_cores


def small(work: Path, rounds: int) -> None:
    builders = Builders(workloads.small(64).write_manifest(work / "bench.yaml"))
    for name, baseline in (("a process for each", builders.processes), ("pool", builders.pool)):
        contest(f"cold, {len(builders.jobs)} small kernels", builders.ours, name, baseline, rounds)


def gemms(work: Path, rounds: int) -> None:
    builders = Builders(workloads.gemms(workloads.TILES).write_manifest(work / "bench.yaml"))
    contest(f"cold, {len(builders.jobs)} GEMMs", builders.ours, "pool", builders.pool, rounds)


def traced(work: Path, rounds: int, manifest: Path = ROOT / "benchmarks/manifests/library.yaml") -> None:
    builders = Builders(manifest)
    contest(f"cold, {len(builders.jobs)} traced variants", builders.ours, "pool", builders.pool, rounds)


def dynamic(manifest: Path, exact: Path, rounds: int) -> None:
    """Build an entry with `dynamic`. The pool compiles what the JIT would need, which `exact` lists."""
    ours, baseline = Builders(manifest), Builders(exact)
    title = f"cold, {len(ours.jobs)} variants for the JIT's {len(baseline.jobs)}"
    contest(title, lambda folder: bool(ours.ours(folder)), "pool", lambda folder: bool(baseline.pool(folder)), rounds)


def rebuilds(work: Path, rounds: int) -> None:
    builders = _one_row(work, rounds, "small kernels", workloads.small(0), "A", 2000)
    builders.pool(work)
    title = f"nothing changed, {len(builders.jobs):,} variants"
    contenders = {"ours": lambda _: builders.ours_as_text(work), "warm pool": lambda _: builders.pool(work)}
    times, outputs = timed(contenders | {"ours with --json": lambda _: builders.ours(work)}, 3 * rounds)
    if outputs[1::3] != outputs[2::3] or not all(": 0 built, 2,000 cached" in str(text) for text in outputs[::3]):
        raise SystemExit(f"{title}: our output differs from the baseline's")
    baseline = times.pop("warm pool")
    for name, seconds in times.items():
        ratio = statistics.median(baseline) / statistics.median(seconds)
        print(f"{title}: {name} {spread(seconds)}, warm pool {spread(baseline)}: {ratio:.2f}x as fast", flush=True)


def table(work: Path, rounds: int) -> None:
    tile = workloads.gemms({"BLOCK_M": [64], "BLOCK_N": [64], "BLOCK_K": [64]})
    _one_row(work, rounds, "GEMMs", tile, "GROUP_M", 500)


def _one_row(work: Path, rounds: int, what: str, workload: Workload, column: str, rows: int) -> Builders:
    values, fresh = list(range(2, rows + 2)), itertools.count(10_000)
    builders = Builders(workloads.write_table(work, workload, column, values))
    (cold,) = timed({"cold": lambda _: builders.ours(work)}, 1)[0]["cold"]

    def edited(_: Path) -> None:
        values[rows // 2] = next(fresh)
        workloads.write_table(work, workload, column, values)
        builders.ours(work)
        if builders.compiled != 1:
            raise SystemExit(f"one row changed, and {builders.compiled} variants were compiled")

    again = timed({"again": edited}, 3 * rounds)[0]["again"]
    ratio = cold / statistics.median(again)
    print(f"one row of {rows:,} {what} changed: {spread(again)}, cold {cold:.1f} s: {ratio:.0f}x as fast", flush=True)
    return builders


def cores(work: Path, rounds: int) -> None:
    """The processes may use 1, 2, 4, … of this machine's cores."""
    builders = Builders(workloads.gemms(workloads.TILES | {"GROUP_M": [4, 8]}).write_manifest(work / "bench.yaml"))
    allowed = sorted(os.sched_getaffinity(0))

    def on(count: int) -> Callable[[Path], object]:
        def build(folder: Path) -> object:
            os.sched_setaffinity(0, allowed[:count])
            return builders.ours(folder)

        return build

    counts = [2**power for power in reversed(range(usable_cores().bit_length()))]
    times, _ = timed({str(count): on(count) for count in counts}, rounds)
    os.sched_setaffinity(0, allowed)
    for count, seconds in reversed(times.items()):
        ratio = statistics.median(times["1"]) / statistics.median(seconds)
        print(f"cold, 96 GEMMs, {count} cores: {spread(seconds)}: {ratio:.2f}x as fast")


PARTS = {part.__name__: part for part in (small, gemms, traced, rebuilds, table, cores)}
# The other two take minutes more, and `cores` needs a larger machine.
USUAL_PARTS = ["small", "gemms", "traced", "rebuilds"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of: {', '.join(PARTS)}. Default: the first four.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--traced", type=Path, metavar="MANIFEST", help="measure only this one, for one gfx9 target")
    parser.add_argument("--dynamic", type=Path, nargs=2, metavar=("MANIFEST", "EXACT"), help=dynamic.__doc__)
    options = parser.parse_args()
    if options.dynamic:
        raise SystemExit(dynamic(*options.dynamic, options.rounds))
    for name in ["traced"] if options.traced else options.parts or USUAL_PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[name](Path(scratch), options.rounds, *filter(None, [options.traced]))
