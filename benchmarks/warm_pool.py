"""The baseline: a pool of warm processes that call `triton.compile`, with no isolation, checks or store.

It imports Triton and hashes it once, before it forks, as a careful author would. It is handed the list of
variants, and prints the digests of their code objects. A single variant is compiled with no pool.
"""

import hashlib
import importlib
import json
import multiprocessing
import os
import sys
from types import SimpleNamespace
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import triton_key


def kernel_at(place: str) -> Any:
    kernel = getattr(importlib.import_module(place.partition(":")[0]), place.partition(":")[2])
    while not isinstance(kernel, triton.JITFunction):
        kernel = kernel.fn
    return kernel


def compile_one(job: dict[str, Any]) -> str:
    kernel, types = kernel_at(job["kernel"]), job["types"]
    signature = {name: types.get(name, "constexpr").partition(":")[0] for name in kernel.arg_names}
    hints = {
        (kernel.arg_names.index(name),): [["tt.divisibility", 16]] * (":16" in kind)
        + [["tt.pointer_range", 32]] * (":small" in kind)
        for name, kind in types.items()
    }
    source = triton.compiler.ASTSource(kernel, signature, job["constants"], hints)
    compiled = triton.compile(source, GPUTarget("hip", job["target"], 64), job["options"])
    return "sha256:" + hashlib.sha256(compiled.kernel).hexdigest()


if __name__ == "__main__":
    sys.path[:0], jobs = json.load(sys.stdin)
    # Libraries such as aiter ask for the target when they are imported.
    target = GPUTarget("hip", jobs[0]["target"], 64)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target))
    for place in {job["kernel"] for job in jobs}:
        kernel_at(place)
    triton_key()
    if len(jobs) == 1:
        print(json.dumps([compile_one(jobs[0])]))
    else:
        with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
            print(json.dumps(pool.map(compile_one, jobs, chunksize=1)))
