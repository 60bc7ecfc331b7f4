"""The replacements for the methods of `Autotuner`. They leave each choice to a `ConfigSelector`."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import MockTensor

from build_farm._patch import patch
from build_farm.runtime.locks import ForkSafeLock
from build_farm.toolchains.triton.kernels import undecorate
from build_farm.toolchains.triton.serve.launch import NotBuiltError, Probe
from build_farm.toolchains.triton.serve.routes import Route
from build_farm.toolchains.triton.serve.selector import ConfigSelector, reshapes_descriptors
from build_farm.toolchains.triton.serve.timing import TIMING, triton_bench, triton_run

# Triton's hooks keep state on the autotuner, and two timings at once would spoil each other.
_choosing = ForkSafeLock()
_triton_warmup = Autotuner.warmup


def install() -> None:
    patch(Autotuner, "run", run)
    patch(Autotuner, "warmup", warmup)
    patch(Autotuner, "_bench", bench)
    patch(Heuristics, "run", run_heuristics)


class _Names(dict[Any, str]):
    def __missing__(self, dtype: Any) -> str:
        return self.setdefault(dtype, str(dtype))


_name_of = _Names().__getitem__
_DTYPE, _NONE = itertools.repeat("dtype"), itertools.repeat(None)


def run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(self.arg_names, args, strict=False), **kwargs)
    # As in Triton, a lone config comes before the cache: programs assign to `configs` to force their choice.
    is_lone = len(self.configs) == 1
    config, route = self.configs[0] if is_lone else self.cache.get(_key(self, given)), None
    if config is not None and not kwargs.get("warmup"):
        kwargs["warmup"] = Probe.IF_BUILT
        try:
            return _launch(self, config, given, args, kwargs)
        except NotBuiltError as error:
            route, kwargs["warmup"] = error.route, False
    # That config is not built for this specialization, or there is no winner yet.
    if undecorate(self) is None:  # Triton's interpreter.
        return triton_run(self, *args, **kwargs)
    if kwargs.get("warmup"):  # Through a decorator such as `@heuristics`. Nothing runs, so nothing can win.
        configs = ConfigSelector(self, args, kwargs).to_warm_up(config)
        return [_launch(self, item, given, args, kwargs) for item in configs][-1]
    if is_lone and route and not route.on_device.shards:  # No release has another config.
        return _launch(self, config, given, args, kwargs)
    key, alternatives = _key(self, given), self.__dict__.setdefault("_build_farm_alternatives", {})
    chosen = alternatives.get((key, route))
    if chosen is None:
        with _choosing:
            winner = self.cache.get(key)
            chosen, cacheable = ConfigSelector(self, args, kwargs).select(winner)
            if cacheable and winner is None:
                self.cache[key] = chosen
            elif cacheable and route:
                alternatives[key, route] = chosen
    return _launch(self, chosen, given, args, kwargs)


def _key(tuner: Any, given: Mapping[str, Any]) -> tuple[Any, ...]:
    """Triton's key, so that `cache` means what programs expect."""
    dtypes = filter(None, map(getattr, given.values(), _DTYPE, _NONE))
    return (*[given[name] for name in tuner.keys if name in given], *map(_name_of, dtypes))


def run_heuristics(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """As Triton's own, which gathers the arguments anew for each heuristic."""
    given, left = dict(zip(self.arg_names, args, strict=False), **kwargs), len(self.values)
    for name, heuristic in self.values.items():
        left -= 1  # What a heuristic does to its arguments must not reach the next.
        given[name] = kwargs[name] = heuristic(given.copy() if left else given)
    return self.fn.run(*args, **kwargs)


def warmup(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    if undecorate(self) is None:
        return _triton_warmup(self, *args, **kwargs)
    args = tuple(map(MockTensor.wrap_dtype, args))
    configs = ConfigSelector(self, args, kwargs).candidates()
    return [self.fn.warmup(*args, **kwargs, **config.all_kwargs()) for config in configs]


def bench(self: Any, /, *args: Any, config: Any, **kwargs: Any) -> Any:
    """Time one config. A library's tuner that has its own `run` still comes through here."""
    if TIMING.get() or undecorate(self) is None:
        return triton_bench(self, *args, config=config, **kwargs)
    return ConfigSelector(self, args, kwargs).time(config)


def _launch(tuner: Any, config: Any, given: Mapping[str, Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tuner.best_config = config
    settings = config.all_kwargs()
    if config.pre_hook is not None:
        # A hook may change its arguments, so it must not run for a config that is then replaced.
        if kwargs["warmup"] is Probe.IF_BUILT:
            route = tuner.fn.run(*args, **kwargs | {"warmup": Probe.WHICH_ROUTE}, **settings)
            if isinstance(route, Route) and not (route.best or route.compiled) and not reshapes_descriptors(given):
                raise NotBuiltError(route)
        config.pre_hook({**given, **kwargs, **settings})
    return tuner.fn.run(*args, **kwargs, **settings)
