"""What the benchmarks compile."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

ROOT = Path(__file__).parents[1]
PYTHON_PATH = [str(ROOT), str(ROOT / "manifests/kernels")]


@dataclass(frozen=True)
class Workload:
    kernel: str
    signature: dict[str, str]
    matrix: dict[str, list[int]]
    target: str = "gfx942"
    tables: tuple[str, ...] = ()

    def write_manifest(self, path: Path) -> Path:
        entry = {"name": "kernel", "kernel": self.kernel, "signature": self.signature, "matrix": self.matrix}
        entry |= {"tables": self.tables} if self.tables else {}
        top = {"version": 1, "name": "bench", "targets": [self.target], "python_path": PYTHON_PATH}
        path.write_text(json.dumps(top | {"kernels": [entry]}))
        return path


def small(count: int) -> Workload:
    signature = {"x": "*fp32:16:small", "y": "*fp32:16:small", "n": "i32"}
    return Workload("benchmarks.kernels:axpy", signature, {"A": list(range(2, count + 2)), "BLOCK": [1024]})


def write_table(folder: Path, workload: Workload, column: str, values: list[int]) -> Path:
    """`column` comes from a tuned table, with a row for each value. Returns the manifest."""
    rows = "".join(f"{row},{value}\n" for row, value in enumerate(values, 1))
    (folder / "tuned.csv").write_text(f"M,{column}\n{rows}")
    matrix = {name: own for name, own in workload.matrix.items() if name != column}
    return replace(workload, matrix=matrix, tables=("tuned.csv",)).write_manifest(folder / "bench.yaml")


# No two of these share a loop, which is the worst case for compression.
TILES = {"BLOCK_M": [16, 32, 64, 128], "BLOCK_N": [32, 64, 128], "BLOCK_K": [32, 64], "num_warps": [4, 8]}
# A tuner also sweeps knobs that change little of the code.
SWEEP = {"BLOCK_M": [64, 128], "BLOCK_N": [64, 128], "BLOCK_K": [32, 64], "num_warps": [4, 8], "GROUP_M": [1, 4, 8]}


def gemms(matrix: dict[str, list[int]], target: str = "gfx942") -> Workload:
    signature = dict.fromkeys(("x", "w", "out"), "*bf16:16:small") | {"M": "i32", "N": "i32:16", "K": "i32:16"}
    return Workload("example_gemm:gemm_kernel", signature, {"GROUP_M": [8]} | matrix, target)
