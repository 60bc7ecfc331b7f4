"""The replacement for `Autotuner.run`: it chooses among the configs that are built."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner, Config
from triton.runtime.jit import MockTensor

from build_farm._patch import private
from build_farm.model.recording import RECORDING_FORMAT, Line
from build_farm.model.values import agrees, value_key
from build_farm.runtime.locks import ForkSafeLock
from build_farm.serving.session import SESSION
from build_farm.toolchains.triton import constants
from build_farm.toolchains.triton.kernels import undecorate
from build_farm.toolchains.triton.launches import tuning_facts, without_sources
from build_farm.toolchains.triton.serve.driver import torch_cuda
from build_farm.toolchains.triton.serve.launch import NotBuiltError, Probe, kernel_on_device
from build_farm.toolchains.triton.serve.routes import Route

_tuner_run = Autotuner.run
# Triton's hooks keep state on the autotuner, and two timings at once would spoil each other.
_choosing = ForkSafeLock()


def run(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(self.arg_names, args, strict=False))
    given |= {name: value for name, value in kwargs.items() if name in self.arg_names}
    # Triton's key, so that `cache` means what programs expect.
    dtypes = [str(value.dtype) for value in given.values() if hasattr(value, "dtype")]
    key = (*[given[name] for name in self.keys if name in given], *dtypes)
    config, route = self.cache.get(key), None
    if config is not None and not kwargs.get("warmup"):
        try:
            return _launch(self, config, given, args, kwargs | {"warmup": Probe.IF_BUILT})
        except NotBuiltError as error:
            route = error.route
    # The winner is not built for this specialization, or there is none yet.
    alternatives = self.__dict__.setdefault("_build_farm_alternatives", {})
    chosen = alternatives.get((key, route))
    if chosen is None:
        if undecorate(self) is None:  # Triton's interpreter.
            return _tuner_run(self, *args, **kwargs)
        with _choosing:
            winner = self.cache.get(key)
            chosen, cacheable = ConfigSelector(self, given, args, kwargs).select(winner)
            if cacheable and winner is None:
                self.cache[key] = chosen
            elif cacheable and route:
                alternatives[key, route] = chosen
    return _launch(self, chosen, given, args, kwargs)


def warmup(self: Any, /, *args: Any, **kwargs: Any) -> list[Any]:
    args = tuple(map(MockTensor.wrap_dtype, args))
    selector = ConfigSelector(self, dict(zip(self.arg_names, args, strict=False)), args, kwargs)
    return [self.fn.warmup(*args, **kwargs, **config.all_kwargs()) for config in selector.candidates()]


def _launch(tuner: Any, config: Any, given: Mapping[str, Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tuner.best_config = config
    settings = config.all_kwargs()
    if config.pre_hook is not None:
        # A hook may change its arguments, so it must not run for a config that is then replaced.
        if kwargs["warmup"] is Probe.IF_BUILT:
            route = tuner.fn.run(*args, **kwargs | {"warmup": Probe.WHICH_ROUTE}, **settings)
            if not (route.best or route.compiled) and not _reshapes_descriptors(given):
                raise NotBuiltError(route)
        config.pre_hook({**given, **kwargs, **settings})
    return tuner.fn.run(*args, **kwargs, **settings)


def _reshapes_descriptors(given: Mapping[str, Any]) -> bool:
    """Return whether a pre_hook may set a descriptor's block shape, so that the variant depends on the hook."""
    return any(hasattr(value, "block_shape") for value in given.values())


class ConfigSelector:
    def __init__(self, tuner: Any, given: Mapping[str, Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        decorated = undecorate(tuner)
        assert decorated is not None
        self._on_device = kernel_on_device(decorated.jit, triton.runtime.driver.active.get_current_device())
        self._given = given
        self._args = args
        self._kwargs = kwargs
        # Triton's methods read the launch's arguments from the autotuner, so each choice works on a copy.
        self._original = tuner
        self._tuner = copy.copy(tuner)
        self._tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))

    def select(self, cached: Any) -> tuple[Any, bool]:
        """Return the config to launch, and whether the choice may be cached."""
        if cached is not None and self._is_built(cached):
            return cached, True
        candidates = self.candidates()
        if cached is not None and not self._is_built(candidates[0]):
            return cached, not self._on_device.policy.strict
        winner = self._pinned(candidates) or (candidates[0] if len(candidates) == 1 else None)
        if winner is None:
            cuda = torch_cuda()
            if cuda and cuda.is_initialized() and cuda.is_current_stream_capturing():
                return candidates[0], False  # Nothing can be timed while a graph is captured.
            winner = self._fastest(candidates)
        if len(self._tuner.configs) > 1 and cached is None:
            self._record_winner(winner)
        return winner, self._is_built(winner) or not self._on_device.policy.strict or self._on_device.allowed

    def candidates(self) -> list[Any]:
        """Return the built configs. If there are none: all if they may compile, or else the first, which will raise."""
        tuner = self._tuner
        pruned = tuner.prune_configs(self._kwargs) if len(tuner.configs) > 1 else tuner.configs
        for configs in self._config_tiers(pruned):
            if built := list(filter(self._is_built, configs)):
                return built
        return list(pruned[:1] if self._on_device.policy.strict and not self._on_device.allowed else pruned)

    def _config_tiers(self, pruned: Sequence[Any]) -> Iterator[Sequence[Any]]:
        """Yield ever larger sets of configs. Early pruning always applies, since what it rejects may be incorrect."""
        yield pruned
        tuner = copy.copy(self._tuner)
        if tuner.perf_model:
            tuner.perf_model = None
            yield tuner.prune_configs(self._kwargs)
        tuner.configs = self._release_configs()
        if tuner.configs and tuner.early_config_prune:
            yield tuner.early_config_prune(tuner.configs, tuner.nargs, **self._kwargs) or ()
        else:
            yield tuner.configs

    def _release_configs(self) -> list[Any]:
        """Return the release's configs, which may include some that the kernel's `@autotune` does not list."""
        declared, configs = self._tuner.configs, {}
        tuned = {name for config in declared for name in config.all_kwargs()}
        for shard in self._on_device.shards:
            for variant in shard.variants:
                settings = variant.specialization.settings(shard.kernel)
                names = (tuned | variant.specialization.options.keys()) - self._kwargs.keys() - {"extern_libs"}
                values = {name: settings[name] for name in sorted(names) if name in settings}
                if not any(
                    isinstance(value, dict) for value in values.values()
                ):  # Never import code that a store names.
                    configs[value_key(values)] = {name: constants.decode(value) for name, value in values.items()}
        launch = ("num_warps", "num_stages", "num_ctas", "maxnreg")
        return [
            Config(
                {name: value for name, value in values.items() if name not in launch},
                **{name: values.get(name) for name in launch},
                pre_hook=declared[0].pre_hook,
            )
            for values in configs.values()
        ]

    def _is_built(self, config: Any) -> bool:
        if not self._on_device.shards:
            return False
        settings = config.all_kwargs()
        if config.pre_hook is not None and _reshapes_descriptors(self._given):
            config.pre_hook({**self._given, **self._kwargs, **settings})
        route: Route = self._tuner.fn.run(*self._args, **self._kwargs | {"warmup": Probe.WHICH_ROUTE}, **settings)
        return route.best is not None

    def _pinned(self, candidates: Sequence[Any]) -> Any:
        winners = [winner for shard in self._on_device.shards for winner in shard.winners]
        named = {name for winner in winners for name in winner.when}
        facts = tuning_facts({name: value for name, value in self._given.items() if name in named})
        for winner in winners:
            if agrees(without_sources(winner.when), without_sources(facts)):
                for config in candidates:
                    settings = self._on_device.kernel.options | _encoded(config)
                    if agrees(without_sources(winner.config), without_sources(settings)):
                        return config
        return None

    def _fastest(self, candidates: Sequence[Any]) -> Any:
        tuner, kwargs = self._tuner, self._kwargs
        timings = {
            config: private(type(tuner), "_bench")(tuner, *self._args, config=config, **kwargs) for config in candidates
        }
        winner = min(timings, key=timings.__getitem__)
        tuner.pre_hook({**tuner.nargs, **kwargs, **winner.all_kwargs()}, reset_only=True)
        self._original.configs_timings = timings
        return winner

    def _record_winner(self, winner: Any) -> None:
        on_device, keys = self._on_device, self._tuner.keys
        if on_device.place and (on_device.policy.record or on_device.policy.miss_log):
            when = tuning_facts({n: v for n, v in self._given.items() if n in keys or hasattr(v, "data_ptr")})
            line = Line(RECORDING_FORMAT, on_device.place, on_device.target.name, when=when, winner=_encoded(winner))
            SESSION.record(line)
            if not on_device.policy.strict and not on_device.allowed and not self._is_built(winner):
                SESSION.log_miss(line)


def _encoded(config: Any) -> dict[str, Any]:
    return {name: constants.encode(value) for name, value in config.all_kwargs().items()}
