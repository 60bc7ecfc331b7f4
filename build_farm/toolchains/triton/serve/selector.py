"""Choosing the config of one autotuned launch, among those that are built."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import triton
from triton.runtime.autotuner import Config

from build_farm.model.recording import RECORDING_FORMAT, Line
from build_farm.model.values import agrees, value_key
from build_farm.runtime.devices import torch_cuda
from build_farm.serving import misses
from build_farm.serving.session import SESSION
from build_farm.toolchains.triton import compat, constants
from build_farm.toolchains.triton.kernels import undecorate
from build_farm.toolchains.triton.launches import tuning_facts, without_sources
from build_farm.toolchains.triton.serve.launch import Probe, kernel_on_device
from build_farm.toolchains.triton.serve.routes import Route
from build_farm.toolchains.triton.serve.timing import fastest, timing, triton_bench


def reshapes_descriptors(given: Mapping[str, Any]) -> bool:
    """Return whether a pre_hook may set a descriptor's block shape, so that the variant depends on the hook."""
    return any(hasattr(value, "block_shape") for value in given.values())


class ConfigSelector:
    def __init__(self, tuner: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        decorated = undecorate(tuner)
        assert decorated is not None
        self._on_device = kernel_on_device(decorated.jit, triton.runtime.driver.active.get_current_device())
        self._args = args
        self._kwargs = kwargs
        # Triton's methods read the launch's arguments from the autotuner, so each choice works on a copy.
        self._original = tuner
        self._tuner = copy.copy(tuner)
        self._tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        self._given = self._tuner.nargs | {name: value for name, value in kwargs.items() if name in tuner.arg_names}
        self._may_compile = not self._on_device.policy.strict or self._on_device.allowed

    def select(self, cached: Any) -> tuple[Any, bool]:
        """Return the config to launch, and whether the choice may be cached."""
        if cached is not None and self.is_built(cached):
            return cached, True
        tuner, candidates = self._tuner, self.candidates()
        if cached is not None and not self.is_built(candidates[0]):
            return cached, not self._on_device.policy.strict
        winner = self._untimed(candidates)
        # The JIT would not tune again, so the program does not expect its buffers to be reset.
        if winner is None and cached is not None:
            is_resetting = tuner.reset_to_zero or tuner.user_defined_pre_hook
            winner = candidates[0] if is_resetting or self._on_device.policy.no_autotune else None
        if winner is None:
            self._check_may_time(candidates)
            cuda = torch_cuda()
            if cuda and cuda.is_initialized() and cuda.is_current_stream_capturing():
                return candidates[0], False  # Nothing can be timed while a graph is captured.
            winner = fastest(self._original, candidates, self._args, self._kwargs, Probe.WHICH_ROUTE)
        elif cached is None and len(tuner.configs) > 1 and (len(self._pruned) > 1 or compat.TIMES_A_LONE_CONFIG):
            # The JIT would have timed here, and then have reset the buffers for the first launch.
            tuner.pre_hook({**tuner.nargs, **self._kwargs, **winner.all_kwargs()}, reset_only=True)
        if len(tuner.configs) > 1 and cached is None:
            self._record_winner(winner)
        return winner, self._may_compile or self.is_built(winner)

    def to_warm_up(self, cached: Any) -> list[Any]:
        """Return the configs that a later launch may need."""
        if cached is not None and self.is_built(cached):
            return [cached]
        candidates = self.candidates()
        return [winner] if (winner := self._untimed(candidates)) else candidates

    def time(self, config: Any) -> Any:
        """Time a config for a library's own tuner. An unbuilt one gets infinity, like one that does not fit."""
        if not (self._may_compile or self.is_built(config)):
            return [math.inf] * 3
        candidates = self.candidates()
        if (winner := self._untimed(candidates)) is not None and self.is_built(winner):
            return [1.0 if _encoded(config) == _encoded(winner) else 2.0] * 3
        self._check_may_time(candidates)
        with timing():
            times = triton_bench(self._original, *self._args, config=config, **self._kwargs)
        best, key = vars(self._original).setdefault("_build_farm_best_times", {}), value_key(self._when)
        if (median := times[0] if isinstance(times, Sequence) else times) < best.get(key, math.inf):
            best[key] = median
            self._record_winner(config)
        return times

    @cached_property
    def _pruned(self) -> list[Any]:
        tuner = self._tuner
        return list(tuner.prune_configs(self._kwargs) if len(tuner.configs) > 1 else tuner.configs)

    def candidates(self) -> list[Any]:
        """Return the built configs. If there are none: all if they may compile, or else the first, which will raise."""
        for configs in self._config_tiers():
            if built := list(filter(self.is_built, configs)):
                return built
        return self._pruned if self._may_compile else self._pruned[:1]

    def _config_tiers(self) -> Iterator[Sequence[Any]]:
        """Yield ever larger sets of configs. Early pruning always applies, since what it rejects may be incorrect."""
        yield self._pruned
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

    def is_built(self, config: Any) -> bool:
        if not self._on_device.shards:
            return False
        settings = config.all_kwargs()
        if config.pre_hook is not None and reshapes_descriptors(self._given):
            config.pre_hook({**self._given, **self._kwargs, **settings})
        route: Route = self._tuner.fn.run(*self._args, **self._kwargs | {"warmup": Probe.WHICH_ROUTE}, **settings)
        return route.best is not None

    def _untimed(self, candidates: Sequence[Any]) -> Any:
        """Return the pinned winner or the only candidate, if there is one."""
        winners = [winner for shard in self._on_device.shards for winner in shard.winners]
        named = {name for winner in winners for name in winner.when}
        facts = tuning_facts({name: value for name, value in self._given.items() if name in named})
        for winner in winners:
            if agrees(without_sources(winner.when), without_sources(facts)):
                for config in candidates:
                    settings = self._on_device.kernel.options | _encoded(config)
                    if agrees(without_sources(winner.config), without_sources(settings)):
                        return config
        return candidates[0] if len(candidates) == 1 else None

    def forbidden_timing(self, candidates: Sequence[Any]) -> misses.Miss | None:
        """Return the miss, if the launch would time these configs and the policy forbids that."""
        on_device = self._on_device
        if not on_device.policy.no_autotune or on_device.allowed or self._untimed(candidates) is not None:
            return None
        error = misses.no_winner(f"{on_device.name} on {on_device.target.name}", self._when, len(candidates))
        return misses.Miss(on_device.modules, lambda: None, lambda: error, error, kernel=on_device.name)

    def _check_may_time(self, candidates: Sequence[Any]) -> None:
        if miss := self.forbidden_timing(candidates):
            misses.decide_miss(miss)

    @cached_property
    def _when(self) -> dict[str, Any]:
        keys = self._tuner.keys
        return tuning_facts({n: v for n, v in self._given.items() if n in keys or hasattr(v, "data_ptr")})

    def _record_winner(self, winner: Any) -> None:
        on_device = self._on_device
        if (on_device.policy.record or on_device.policy.miss_log) and on_device.place:
            where = (RECORDING_FORMAT, on_device.place, on_device.target.name)
            line = Line(*where, when=self._when, winner=_encoded(winner))
            SESSION.record(line)
            if not on_device.policy.strict and not on_device.allowed and not self.is_built(winner):
                SESSION.log_miss(line)


def _encoded(config: Any) -> dict[str, Any]:
    return {name: constants.encode(value) for name, value in config.all_kwargs().items()}
