"""One kernel on one device: what the active releases hold of it, and how each launch of it is served."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import triton
from triton.runtime.jit import JITCallable

from build_farm.model.encoding import fingerprint
from build_farm.model.errors import LaunchError, MissError, StaleKernelError, WrongDeviceError
from build_farm.model.recording import Line
from build_farm.model.release import Shard, ShardRef, Variant
from build_farm.model.targets import Target, target_name, wave_size_of
from build_farm.model.values import show_config
from build_farm.model.variants import Kernel, Specialization
from build_farm.runtime.catalog import Catalog
from build_farm.serving.misses import Index, covering_entry, dropped_for, nearest
from build_farm.serving.session import SESSION
from build_farm.toolchains.common.imports import module_name
from build_farm.toolchains.triton import launches
from build_farm.toolchains.triton.identity import identify
from build_farm.toolchains.triton.kernels import describe
from build_farm.toolchains.triton.serve.compiled_kernel import ServedKernel
from build_farm.toolchains.triton.signatures import binder_for

_NO_ENV = fingerprint(())


class Route:
    """How one class of launches is served. Its variant is loaded on first use."""

    def __init__(self, site: "Site", values: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        self.site = site
        self.wanted = launches.specialize(site.jit, site.kernel, site.target, values, keywords)
        # A function that is passed as a constexpr reads variables too.
        functions = [value for value in _flat(values) if isinstance(value, JITCallable)]
        self.watched = identify(functions) if functions else None
        self.found = site.find(self.wanted, values, keywords)
        self.exact = self.found is not None and self.found[0] == 0
        # True once Triton's JIT has launched it, where the policy lets it.
        self.compiled = False
        self._keywords = {name: value for name, value in keywords.items() if name == "extern_libs"}

    @cached_property
    def served(self) -> ServedKernel | None:
        if self.found is None:
            return None
        served = ServedKernel(self.site.jit, *self.found[1:], self.site.device)
        if SESSION.policy.record:
            SESSION.record(self.line)
        return served

    @cached_property
    def line(self) -> Line:
        site = self.site
        return launches.variant_line(site.place, site.kernel, site.target.name, self.wanted, self._keywords)

    @cached_property
    def known_failure(self) -> str | None:
        return self.site.known_failure(self.wanted)

    @cached_property
    def miss(self) -> tuple[type[LaunchError], str]:
        return self.site.explain(self.wanted, self.line)


class Site:
    def __init__(self, jit: Any, device: int) -> None:
        driver = SESSION.context.driver
        self.jit = jit
        self.device = device
        self.policy = SESSION.policy
        self.identity = identify(jit)
        self.allowed = self.policy.allows(jit.__module__) or self.policy.allows(module_name(jit.__module__))
        name = target_name(driver.architecture(device))
        self.target = Target(name, wave_size_of(name), lds_bytes=0)
        self.binder = binder_for(jit, sized=self.target.backend == "hip")
        self.routes: dict[object, Route] = {}
        self._wrong_device = ""
        self._namesakes: list[tuple[Catalog, ShardRef]] = []
        try:
            self._namesakes = [pair for pair in SESSION.shards_for(device) if pair[1].name == jit.__name__]
            if self.policy.preload:
                SESSION.preload_once(device)
        except WrongDeviceError as error:
            self._wrong_device = str(error)
        self._indexes = [
            (catalog, Index(catalog.shard(ref)))
            for catalog, ref in self._namesakes
            if ref.source == self.identity.digest and catalog.built_with("triton") == triton.__version__
        ]
        # Within a release, what was built with no `env` comes first.
        order = [catalog for catalog, _ in self._indexes]
        self._indexes.sort(key=lambda pair: (order.index(pair[0]), pair[1].shard.environment != _NO_ENV))
        self.shards = [index.shard for _, index in self._indexes]

    @cached_property
    def kernel(self) -> Kernel:
        # The build's defaults count, not those that this process's environment would give.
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
        found = []
        for catalog, index in self._indexes:
            # Another `env` may give the options other defaults.
            kernel = index.shard.kernel
            own = (
                wanted
                if kernel is self.kernel
                else launches.specialize(self.jit, kernel, self.target, values, keywords)
            )
            found += [(slack, catalog, index.shard, variant) for slack, variant in index.serving(own)]
        return min(
            (item for item in found if not (item[0] and self.policy.exact)), key=lambda item: item[0], default=None
        )

    def known_failure(self, wanted: Specialization) -> str | None:
        for catalog, index in self._indexes:
            if dropped := dropped_for(index.shard, wanted):
                what = f"{self.jit.__name__} on {self.target.name} with {show_config(dropped.origin.config)}"
                return f"{what} {catalog.why_dropped(dropped)}"
        return None

    def explain(self, wanted: Specialization, line: Line) -> tuple[type[LaunchError], str]:
        what = f"{module_name(self.jit.__module__)}:{self.jit.__name__} on {self.target.name}"
        if self._wrong_device:
            return WrongDeviceError, f"{what} cannot be served: {self._wrong_device}"
        if not self.shards and (why := self._staleness()):
            return StaleKernelError, f"{what} is stale: {why}"
        if line.unservable:
            return MissError, f"{what} cannot be served: {line.unservable}. To let it compile, allow its module."
        names = " or ".join(f"`{catalog.root.name}`" for catalog in SESSION.catalogs)
        head = f"{what} has no variant for this launch in {names}" if self.shards else f"{what} is not in {names}"
        closest = nearest(self.shards, wanted, exact=self.policy.exact)
        return MissError, f"{head}.\n{closest}To cover it, add this to the manifest's kernels:\n{covering_entry(line)}"

    def _staleness(self) -> str | None:
        own = module_name(self.jit.__module__).rpartition(".")[2]
        for catalog, ref in self._namesakes:
            if ref.source == self.identity.digest:
                return (
                    f"{catalog} was built with Triton {catalog.built_with('triton')}, and this is "
                    f"{triton.__version__}. Build with this Triton, or install that one."
                )
            if ref.module.rpartition(".")[2] == own:
                return f"its source, a helper or a constant has changed since {catalog} was built. Build again."
        return None


def _flat(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        value = value.value if isinstance(value, triton.language.constexpr) else value
        yield from _flat(value) if isinstance(value, tuple) else [value]
