"""The size of a store over 200 rounds of edit, build and gc, as a ratio to a fresh store of the same sources."""

import json
import random
import tempfile
from pathlib import Path

from benchmarks.measuring import run

ROUNDS, KERNELS = 200, 20
SOURCE = """\
import triton
import triton.language as tl

@triton.jit
def norm{number}(x, y, width, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * width + at, mask=at < width, other=0.0)
    scale = tl.rsqrt(tl.sum(row * row) / width + {edit}e-6)
    tl.store(y + tl.program_id(0) * width + at, row * scale, mask=at < width)
"""


def sizes(store: Path) -> tuple[int, int]:
    """Return the bytes of a store's files, and the space that it takes on the disk."""
    paths = list(store.rglob("*"))
    return sum(p.stat().st_size for p in paths if p.is_file()), sum(p.stat().st_blocks * 512 for p in paths)


def churn(folder: Path) -> None:
    def build(store: Path) -> int:
        report = run("build_farm", "build", folder / "bench.yaml", "--store", store, "--json", XDG_CACHE_HOME=folder)
        return int(report["compiled"])

    def edit(number: int, count: int) -> None:
        (folder / f"ops{number}.py").write_text(SOURCE.format(number=number, edit=count + 1))

    entry = {"signature": {"x": "*fp32:16", "y": "*fp32:16", "width": "i32"}, "matrix": {"BLOCK": [256, 1024, 4096]}}
    entries = [entry | {"name": f"norm{n}", "kernel": f"ops{n}:norm{n}"} for n in range(KERNELS)]
    top = {"version": 1, "name": "bench", "targets": ["gfx942"], "python_path": ["."], "kernels": entries}
    (folder / "bench.yaml").write_text(json.dumps(top))
    for number in range(KERNELS):
        edit(number, 0)
    store, rng, history, repacked = folder / "store", random.Random(0), [], 0
    variants, compiled = build(store), 0
    for count in range(1, ROUNDS + 1):
        edit(rng.randrange(KERNELS), count)
        compiled += build(store)
        repacked += len(run("build_farm", "gc", "--store", store, "--older-than", "0", "--json")["repacked"])
        history.append(sizes(store))
    build(folder / "fresh")
    print(f"churn, {variants} variants, {ROUNDS} rounds: {compiled} compiles, {repacked} packs repacked")
    for name, fresh, column in zip(
        ("files", "on disk"), sizes(folder / "fresh"), zip(*history, strict=True), strict=True
    ):
        print(
            f"churn, {name}: fresh {fresh:,} B; last round {column[-1] / fresh:.2f}x, worst {max(column) / fresh:.2f}x"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        churn(Path(scratch))
