"""Timing configs with Triton's own autotuner, and so with its hooks, its log and `cache_results`."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import triton
from triton.compiler.compiler import make_backend
from triton.runtime.autotuner import Autotuner

from build_farm._patch import private

triton_run, triton_bench = Autotuner.run, private(Autotuner, "_bench")
TIMING = ContextVar("timing", default=False)


@contextmanager
def timing() -> Iterator[None]:
    token = TIMING.set(True)
    try:
        yield
    finally:
        TIMING.reset(token)


def fastest(tuner: Any, configs: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any], no_launch: int) -> Any:
    """Return the fastest config. `no_launch` is a value of `warmup` that keeps Triton from launching the winner."""
    twin = copy.copy(tuner)
    twin.configs, twin.cache = list(configs), {}
    twin.cache_results = tuner.cache_results and _has_disk_cache()
    twin.prune_configs = lambda _: twin.configs
    twin._bench = lambda *_, config, **__: type(tuner)._bench(twin, *args, config=config, **kwargs)
    try:
        with timing():
            triton_run(twin, *args, **{**kwargs, "warmup": no_launch})
    finally:  # These make a cycle, which would hold the launch's tensors until the next garbage collection.
        del twin.prune_configs, twin._bench
    vars(tuner).update({name: vars(twin)[name] for name in vars(twin).keys() & {"configs_timings", "bench_time"}})
    return twin.best_config


@cache
def _has_disk_cache() -> bool:
    """`cache_results` needs a folder to write in, and the assembler's version. A served program may have neither."""
    try:
        make_backend(triton.runtime.driver.active.get_current_target()).hash()
        private(triton.runtime, "cache.get_cache_manager")("00").put("", "build-farm", binary=False)
    except (OSError, RuntimeError):
        return False
    return True
