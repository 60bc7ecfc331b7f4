"""Runs a script whose torch.compile makes GPU kernels for CPU tensors, and launches them on a stand-in library.

Usage: inductor_on_stand_in.py hip|cuda SCRIPT ARGUMENT...

Inductor's code generator, tuner and caches are the real ones. No kernel runs, so the timer is not: $FASTEST says
whether the `first` or the `last` config that is timed wins.
"""

import itertools
import json
import os
import runpy
import sys

import torch
import torch._inductor.config
from torch._inductor.runtime import hints, triton_helpers, triton_heuristics

import build_farm

BACKEND = sys.argv[1]
GPU = hints.DeviceProperties(
    *(BACKEND, None, 132),
    **({"cc": "gfx942", "warp_size": 64} if BACKEND == "hip" else {"cc": 90, "warp_size": 32}),
    major=9,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
)
TIMINGS = itertools.count(1)


def bench(tuner, launcher, *args, **kwargs):
    return next(TIMINGS) ** (-1 if os.environ.get("FASTEST") == "last" else 1)


torch.utils._triton.has_triton = lambda: True
hints.DeviceProperties.create = lambda device: GPU
triton_helpers.set_driver_to_gpu = triton_helpers.set_driver_to_cpu = lambda: None
triton_heuristics.CachingAutotuner.bench = bench
torch._inductor.config.cpu_backend = "triton"
torch._inductor.config.use_static_triton_launcher = False  # It needs a torch that is built for a GPU.
torch._inductor.config.worker_start_method = "fork"  # So that the workers have these patches.
if os.environ.get("TORCHINDUCTOR_COMPILE_THREADS", "1") != "1":
    from torch._inductor.async_compile import AsyncCompile

    AsyncCompile.wait_pool_ready()

del sys.argv[:2]
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
except Exception as error:
    sys.exit(f"{type(error).__name__}: {error}")
counters = torch._dynamo.utils.counters
hits = counters["inductor"]["fxgraph_cache_hit"], counters["aot_autograd"]["autograd_cache_hit"]
served = build_farm.counts()
print(json.dumps({"timed": next(TIMINGS) - 1, "graph_hits": hits, "hits": served.hits, "allowed": served.allowed}))
