"""The baseline: a pool of warm processes that call `triton.compile`, with no isolation, checks or store.

It imports Triton and hashes it once, before it forks, as a careful author would.
"""

import hashlib
import importlib
import json
import multiprocessing
import os
import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import triton_key


def compile_one(config: dict[str, int]) -> str:
    constexprs = {name: value for name, value in config.items() if name in KERNEL.arg_names}
    signature = {name: SIGNATURE.get(name, "constexpr").partition(":")[0] for name in KERNEL.arg_names}
    hints = {
        (KERNEL.arg_names.index(name),): [["tt.divisibility", 16]] + [["tt.pointer_range", 32]] * ("small" in kind)
        for name, kind in SIGNATURE.items()
        if ":16" in kind
    }
    options = {name: value for name, value in config.items() if name not in constexprs}
    compiled = triton.compile(triton.compiler.ASTSource(KERNEL, signature, constexprs, hints), TARGET, options)
    return "sha256:" + hashlib.sha256(compiled.kernel).hexdigest()


if __name__ == "__main__":
    place, SIGNATURE, configs, arch = json.load(sys.stdin)
    KERNEL = getattr(importlib.import_module(place.partition(":")[0]), place.partition(":")[2])
    TARGET = GPUTarget("hip", arch, 64)
    triton_key()
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        print(json.dumps(pool.map(compile_one, configs, chunksize=1)))
