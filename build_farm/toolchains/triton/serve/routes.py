"""One kernel on one device: what the active releases hold of it, and how each launch of it is served."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import triton
from triton.runtime.jit import JITCallable

from build_farm.model.encoding import fingerprint
from build_farm.model.errors import KnownFailureError, LaunchError, MissError, WrongDeviceError
from build_farm.model.matching import EXACT, match
from build_farm.model.recording import Line
from build_farm.model.release import Shard, ShardRef, Variant
from build_farm.model.targets import Target, target_name, wave_size_of
from build_farm.model.values import show_config, value_key
from build_farm.model.variants import Kernel, Specialization
from build_farm.runtime.catalog import Catalog
from build_farm.serving import misses
from build_farm.serving.session import SESSION
from build_farm.toolchains.common.imports import module_name
from build_farm.toolchains.triton import SPEC, launches
from build_farm.toolchains.triton.identity import identify
from build_farm.toolchains.triton.kernels import describe
from build_farm.toolchains.triton.serve.compiled_kernel import ServedKernel
from build_farm.toolchains.triton.signatures import binder_for

_NO_ENV = fingerprint(())


class Route:
    """How one class of launches is served. Its variant is loaded on first use."""

    def __init__(self, on_device: "KernelOnDevice", values: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        self.on_device = on_device
        self.wanted = launches.specialize(on_device.jit, on_device.kernel, on_device.target, values, keywords)
        # A function that is passed as a constexpr reads variables too.
        functions = [value for value in _flatten(values) if isinstance(value, JITCallable)]
        self.watched = identify(functions) if functions else None
        self.best = on_device.find(self.wanted, values, keywords)
        self.exact = self.best is not None and self.best[0] == EXACT
        # True once Triton's JIT has launched it, if the policy permits that.
        self.compiled = False
        self._keywords = {name: value for name, value in keywords.items() if name == "extern_libs"}

    @cached_property
    def served(self) -> ServedKernel | None:
        if self.best is None:
            return None
        _, catalog, shard, variant = self.best
        served = ServedKernel(self.on_device.jit, catalog, shard, variant, self.on_device.device)
        if SESSION.policy.record:
            SESSION.record(self.line)
        return served

    @cached_property
    def line(self) -> Line:
        on_device = self.on_device
        return launches.variant_line(
            on_device.place, on_device.kernel, on_device.target.name, self.wanted, self._keywords
        )

    @cached_property
    def miss(self) -> misses.Miss:
        on_device = self.on_device
        failure = on_device.known_failure(self.wanted)
        return misses.Miss(on_device.modules, lambda: self.line, lambda: on_device.explain(self), failure)


class _Index:
    """A shard's variants, by config."""

    def __init__(self, catalog: Catalog, shard: Shard) -> None:
        self.catalog, self.shard = catalog, shard
        self._constexprs = [at for at, parameter in enumerate(shard.kernel.parameters) if parameter.constexpr]
        self._by_config: dict[str, list[Variant]] = {}
        for variant in shard.variants:
            self._by_config.setdefault(self._config_key(variant.specialization), []).append(variant)

    def _config_key(self, specialization: Specialization) -> str:
        return value_key(([specialization.arguments[at] for at in self._constexprs], specialization.options))

    def matches(self, wanted: Specialization, exact: bool) -> Iterator[tuple[int, Catalog, Shard, Variant]]:
        """Yield each variant that may serve, after its rank."""
        for variant in self._by_config.get(self._config_key(wanted), ()):
            if isinstance(rank := match(variant.specialization.arguments, wanted.arguments, exact=exact), int):
                yield rank, self.catalog, self.shard, variant


class KernelOnDevice:
    def __init__(self, jit: Any, device: int) -> None:
        driver = SESSION.context.driver
        self.jit = jit
        self.device = device
        self.policy = SESSION.policy
        self.identity = identify(jit)
        self.modules = (jit.__module__, module_name(jit.__module__))
        self.allowed = any(map(self.policy.allows, self.modules))
        name = target_name(driver.architecture(device))
        self.target = Target(name, wave_size_of(name), lds_bytes=0)
        self.binder = binder_for(jit, sized=self.target.backend == "hip")
        self.routes: dict[object, Route] = {}
        self._wrong_device = ""
        self._same_name: list[tuple[Catalog, ShardRef]] = []
        try:
            self._same_name = [pair for pair in SESSION.shards_for(device) if pair[1].name == jit.__name__]
            if self.policy.preload:
                SESSION.preload_once(device)
        except WrongDeviceError as error:
            self._wrong_device = str(error)
        self._indexes = [
            _Index(catalog, catalog.shard(ref))
            for catalog, ref in self._same_name
            if ref.source == self.identity.digest and catalog.built_with(SPEC.name) == triton.__version__
        ]
        # Within a release, what was built with no `env` comes first.
        order = [index.catalog for index in self._indexes]
        self._indexes.sort(key=lambda index: (order.index(index.catalog), index.shard.environment != _NO_ENV))
        self.shards = [index.shard for index in self._indexes]

    @cached_property
    def kernel(self) -> Kernel:
        # Use the build's option defaults, not those of this process's environment.
        return self.shards[0].kernel if self.shards else describe(self.jit, self.identity.digest, self.target)

    @cached_property
    def place(self) -> str | None:
        return launches.place_of(self.jit)

    def route(self, key: object, values: Sequence[Any], keywords: Mapping[str, Any]) -> Route:
        route = self.routes.get(key)
        if route is None or (route.watched and not route.watched.holds()):
            route = self.routes[key] = Route(self, values, keywords)
        return route

    def find(
        self, wanted: Specialization, values: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[int, Catalog, Shard, Variant] | None:
        if launches.unlaunchable(wanted):
            return None
        matches: list[tuple[int, Catalog, Shard, Variant]] = []
        for index in self._indexes:
            call = wanted
            if index.shard.kernel is not self.kernel:  # Another `env` may give the options other defaults.
                call = launches.specialize(self.jit, index.shard.kernel, self.target, values, keywords)
            matches += index.matches(call, self.policy.exact)
        return min(matches, key=lambda item: item[0], default=None)

    def known_failure(self, wanted: Specialization) -> KnownFailureError | None:
        """Return the build's error for a dropped variant that would have served."""
        for index in self._indexes:
            for dropped in index.shard.dropped:
                built = dropped.specialization
                same_options = value_key(built.options) == value_key(wanted.options)
                if same_options and isinstance(match(built.arguments, wanted.arguments), int):
                    what = f"{self.jit.__name__} on {self.target.name} with {show_config(dropped.origin.config)}"
                    return index.catalog.known_failure(what, dropped)
        return None

    def explain(self, route: Route) -> LaunchError:
        module = module_name(self.jit.__module__)
        what = f"{module}:{self.jit.__name__} on {self.target.name}"
        if self._wrong_device:
            return misses.wrong_device(what, self._wrong_device)
        for catalog, ref in () if self.shards else self._same_name:
            if ref.source == self.identity.digest:
                return misses.stale_compiler(
                    what, catalog, SPEC.title, catalog.built_with(SPEC.name), triton.__version__
                )
            if ref.module.rpartition(".")[2] == module.rpartition(".")[2]:
                return misses.stale_source(what, catalog)
        if route.line.unservable:
            return MissError(f"{what} cannot be served: {route.line.unservable}. To let it compile, allow its module.")
        return misses.no_variant(what, self.shards, route.wanted, route.line, exact=self.policy.exact)


def _flatten(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        value = value.value if isinstance(value, triton.language.constexpr) else value
        yield from _flatten(value) if isinstance(value, tuple) else [value]
