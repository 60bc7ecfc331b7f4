"""One kernel on one device: what the active releases hold of it, and how each launch of it is served."""

import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from triton.runtime.errors import OutOfResources

from build_farm.model.arguments import Path
from build_farm.model.errors import KnownFailureError, LaunchError, MissError, WrongDeviceError
from build_farm.model.matching import EXACT, match
from build_farm.model.recording import Line, is_recorded_copy
from build_farm.model.release import IDENTITY, ShardRef
from build_farm.model.targets import Target, wave_size_of
from build_farm.model.values import show_config, value_key
from build_farm.model.variants import Kernel, Specialization
from build_farm.runtime.catalog import Catalog
from build_farm.serving import misses
from build_farm.serving.session import SESSION
from build_farm.toolchains.common.imports import module_name
from build_farm.toolchains.triton import launches, settings, standalone
from build_farm.toolchains.triton.front_end import Source, constants_of
from build_farm.toolchains.triton.identity import identify, version
from build_farm.toolchains.triton.kernels import describe
from build_farm.toolchains.triton.serve.compiled_kernel import ServedKernel
from build_farm.toolchains.triton.serve.index import Index, Match, compiler_check
from build_farm.toolchains.triton.signatures import binder_for

# Each value of a dynamic constexpr has a route, and a server may meet ever more of them.
_MOST_ROUTES = 2**15


class _DroppedError(KnownFailureError, OutOfResources):  # type: ignore[misc]
    """Libraries catch `OutOfResources` to pass over a config that does not work on this GPU."""

    def __init__(self, message: str) -> None:
        OutOfResources.__init__(self, 0, 0, "a resource")
        self.args = (message,)

    __str__ = KnownFailureError.__str__

    def __reduce__(self) -> Any:
        return KnownFailureError, self.args


_DroppedError.__name__ = _DroppedError.__qualname__ = KnownFailureError.__name__


class Route:
    """How one class of launches is served. Its variant is loaded on first use."""

    def __init__(self, on_device: "KernelOnDevice", values: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        self.on_device = on_device
        now = self.settings = settings.current(rescan=True)
        self.wanted = launches.specialize(on_device.jit, on_device.kernel, on_device.target, values, keywords, now)
        # An object that is passed as a constexpr reads variables too.
        self._constants = constants_of(self.wanted, values)
        objects = launches.identity_of_constants(list(self._constants.values()))
        self.watched = objects if objects and objects.may_change else None
        self.gaps = on_device.identity.gaps + (objects.gaps if objects else ())
        # The release that has a variant for it, but of other IR.
        self.stale_in: Catalog | None = None
        self.best: Match | None = None
        for candidate in on_device.matches(self.wanted, values, keywords, now):
            if not self.gaps or self._has_same_ir(candidate, values, keywords):
                self.best = candidate
                break
            self.stale_in = candidate.catalog
        self.exact = self.best is not None and self.best.rank == EXACT
        if self.best:
            self.count = SESSION.statistics.counter(on_device.name, "hits" if self.exact else "inexact_hits")
        is_logged = SESSION.policy.miss_log and not self.exact
        self._shapes = misses.shapes_of(zip(on_device.jit.arg_names, values, strict=False)) if is_logged else {}
        # True once Triton's JIT has launched it, if the policy permits that.
        self.compiled = False
        self.launches = itertools.count(1)
        self._keywords = {name: value for name, value in keywords.items() if name == "extern_libs"}

    def _has_same_ir(self, match: Match, values: Sequence[Any], keywords: Mapping[str, Any]) -> bool:
        """Run the front end, where the identity cannot tell whether the kernel has changed."""
        on_device, variant = self.on_device, match.variant
        if not variant.built.ir_digest:  # Format 1 has none.
            return True
        if id(variant) in on_device.confirmed and not self.watched:
            return True
        source = Source.launched(on_device.jit, match.shard.kernel, variant.specialization, values, keywords)
        if is_same := source.ir_digest(on_device.target) == variant.built.ir_digest:
            on_device.confirmed.add(id(variant))
        for identity in filter(None, (on_device.identity, self.watched)):
            identity.accept_changes()
        return is_same

    @cached_property
    def served(self) -> ServedKernel | None:
        if self.best is None:
            return None
        served = self.on_device.loaded(self.best, self._constants)
        if SESSION.policy.record:
            SESSION.record(self.line)
        if SESSION.policy.log_inexact and not self.exact and not self.line.unservable:
            SESSION.log_miss(self.line, shapes=self._shapes)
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
        failure, kind = on_device.known_failure(self.wanted)
        return misses.Miss(
            on_device.modules,
            lambda: self.line,
            lambda: on_device.explain(self),
            failure,
            kernel=on_device.name,
            shapes=self._shapes,
            exceeds_limits=kind == "resources",
        )


class KernelOnDevice:
    def __init__(self, jit: Any, device: int) -> None:
        self.jit = jit
        self.device = device
        self.policy = SESSION.policy
        self.identity = identify(jit)
        self.modules = (jit.__module__, module_name(jit.__module__))
        self.name = f"{self.modules[1]}:{jit.__name__}"
        self.allowed = any(map(self.policy.allows, self.modules))
        name = SESSION.context.target(device)
        self.target = Target(name, wave_size_of(name), lds_bytes=0)
        self.binder = binder_for(jit, sized=self.target.backend == "hip")
        self.routes: dict[object, Route] = {}
        # The ids of the variants whose IR the front end has confirmed.
        self.confirmed: set[int] = set()
        self._loaded: dict[int, ServedKernel] = {}
        self._wrong_device = ""
        self._same_name: list[tuple[Catalog, ShardRef]] = []
        try:
            self._same_name = [pair for pair in SESSION.shards_for(device) if pair[1].name == jit.__name__]
            if self.policy.preload:
                SESSION.preload_once(device)
        except WrongDeviceError as error:
            self._wrong_device = str(error)
        self._indexes = [
            Index(catalog, catalog.shard(ref))
            for catalog, ref in self._same_name
            if ref.source == self._source_in(catalog) and not compiler_check().difference(catalog.root)
        ]
        # Within a release, what was built with no `env` comes first.
        order = [index.catalog for index in self._indexes]
        self._indexes.sort(key=lambda index: (order.index(index.catalog), index.has_env))
        self.shards = [index.shard for index in self._indexes]

    def _source_in(self, catalog: Catalog) -> str:
        """The kernel's identity, as this release computed identities."""
        if catalog.root.identity == IDENTITY:
            return self.identity.digest
        with version(catalog.root.identity):
            return identify(self.jit).digest

    @cached_property
    def kernel(self) -> Kernel:
        current = (index.shard.kernel for index in self._indexes if index.catalog.root.identity == IDENTITY)
        return next(current, None) or describe(self.jit, self.identity.digest, self.target)

    @cached_property
    def place(self) -> str | None:
        place = launches.place_of(self.jit)
        # A script that was recorded on a GPU is imported by the build, so that its recording outlives an edit.
        if self.policy.record and not (place and self.modules[0] != self.modules[1]):
            return standalone.recorded_place(self.jit, self.identity.digest, SESSION.record_source)
        return place

    def route(self, key: object, values: Sequence[Any], keywords: Mapping[str, Any]) -> Route:
        route = self.routes.get(key)
        if route is None or (route.watched and not route.watched.holds()):
            if len(self.routes) >= _MOST_ROUTES:
                self.routes.clear()
            route = self.routes[key] = Route(self, values, keywords)
        return route

    def loaded(self, match: Match, constants: Mapping[Path, Any]) -> ServedKernel:
        """Many routes may lead to one variant, as each value of a dynamic constexpr does."""
        if (key := id(match.variant)) not in self._loaded:
            with SESSION.statistics.loading(self.name):
                served = ServedKernel(self.jit, match.catalog, match.shard, match.variant, self.device, constants)
            self._loaded[key] = served
            if self.device in self.jit.device_caches:
                self.jit.device_caches[self.device][0][served.hash] = served
        return self._loaded[key]

    def served_kernels(self) -> dict[str, ServedKernel]:
        return {served.hash: served for served in self._loaded.values()}

    def matches(
        self, wanted: Specialization, values: Sequence[Any], keywords: Mapping[str, Any], now: settings.Snapshot
    ) -> list[Match]:
        """Return the variants that may serve, the best first."""
        matches: list[Match] = []
        for index in () if launches.unlaunchable(wanted) else self._indexes:
            call = wanted
            if index.shard.kernel is not self.kernel:  # Format 1 has other option defaults, and other identities.
                with version(index.catalog.root.identity):
                    call = launches.specialize(self.jit, index.shard.kernel, self.target, values, keywords, now)
            matches += index.matches(call, self.policy.exact)
        return sorted(matches, key=lambda match: match.rank)

    def known_failure(self, wanted: Specialization) -> tuple[KnownFailureError | None, str]:
        """Return the build's error for a dropped variant that would have served, and the kind of its failure."""
        for index in self._indexes:
            # Where a general variant failed, the JIT's more specialized one may well compile.
            for dropped in (item for item in index.shard.dropped if item.rule != "generalize"):
                built = dropped.specialization
                same_options = value_key(built.options) == value_key(wanted.options) and built.knobs == wanted.knobs
                if same_options and isinstance(match(built.arguments, wanted.arguments), int):
                    config = f" with {show_config(dropped.origin.config)}" if dropped.origin.config else ""
                    what = f"{self.jit.__name__} on {self.target.name}{config}"
                    return _DroppedError(*index.catalog.known_failure(what, dropped).args), dropped.kind
        return None, ""

    def explain(self, route: Route) -> LaunchError:
        module = module_name(self.jit.__module__)
        what = f"{self.name} on {self.target.name}"
        if self._wrong_device:
            return misses.wrong_device(what, self._wrong_device)
        for catalog, ref in () if self.shards else self._same_name:
            if ref.source == self._source_in(catalog):
                return compiler_check().error(what, catalog)
            if is_recorded_copy(ref.module) and not standalone.importable_as(self.jit):
                return misses.stale_copy(what, catalog)
            if ref.module.rpartition(".")[2] == module.rpartition(".")[2]:
                return misses.stale_source(what, catalog)
        if route.stale_in:
            return misses.stale_ir(what, route.stale_in, route.gaps)
        if route.line.unservable:
            return MissError(f"{what} cannot be served: {route.line.unservable}. To let it compile, allow its module.")
        set_by = settings.current().variables_of_options
        return misses.no_variant(what, self.shards, route.wanted, route.line, exact=self.policy.exact, set_by=set_by)
