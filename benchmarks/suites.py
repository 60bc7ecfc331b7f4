"""Releases of many kernels, for the fetch benchmark. Each kernel is generated into a module of its own."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from benchmarks import workloads

_HEADER = "import triton\nimport triton.language as tl\n"
_SMALL = """

@triton.jit
def {name}(x, y, n, A: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = A * tl.load(x + at, mask=at < n) + tl.load(y + at, mask=at < n)
    tl.store(y + at, {epilogue}, mask=at < n)
"""
_GEMM = """from example_gemm import product, store_tile, tile_of


@triton.jit
def {name}(
    x, w, out, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr
):
    rows, columns = tile_of(M, N, BLOCK_M, BLOCK_N, GROUP_M)
    v = product(x, w, rows, columns, M, N, K, BLOCK_K, tl.float32)
    store_tile(out, {epilogue}, rows, columns, M, N)
"""
# A kernel's number chooses one, and is its constant.
_EPILOGUES = ("v * {}", "v + {}", "tl.maximum(v, {})", "v * v + {}", "tl.abs(v) * {}", "tl.where(v > 0, v, v * {})")


@dataclass(frozen=True)
class Suite:
    template: str
    workload: workloads.Workload

    @property
    def variants_per_kernel(self) -> int:
        return math.prod(map(len, self.workload.matrix.values()))

    def write_manifest(self, folder: Path, variants: int, *, edited: bool = False) -> Path:
        """Write enough kernels for this many variants. `edited` changes the first one's constant."""
        entries = []
        for number in range(math.ceil(variants / self.variants_per_kernel)):
            name, constant = f"kernel_{number}", 0.25 if edited and not number else number + 1.5
            epilogue = _EPILOGUES[number % len(_EPILOGUES)].format(constant)
            (folder / f"{name}.py").write_text(_HEADER + self.template.format(name=name, epilogue=epilogue))
            entry = {"name": name, "kernel": f"{name}:{name}"}
            entries.append(entry | {"signature": self.workload.signature, "matrix": self.workload.matrix})
        top = {"version": 1, "name": "bench", "targets": [self.workload.target]}
        top["python_path"] = [str(folder), *workloads.PYTHON_PATH]
        (manifest := folder / "bench.yaml").write_text(json.dumps(top | {"kernels": entries}))
        return manifest


SUITES = {"small": Suite(_SMALL, workloads.small(100)), "gemms": Suite(_GEMM, workloads.gemms(workloads.TILES))}
