"""`kernel[grid](...)`: one config of one entry, ready to launch."""

import itertools
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MethodType
from typing import TYPE_CHECKING, Any

from build_farm.model.errors import ArgumentError, did_you_mean
from build_farm.model.values import Config, agrees, show_config, show_value
from build_farm.runtime.catalog import Catalog
from build_farm.runtime.classification import EntryOnDevice
from build_farm.runtime.devices import stream_handle
from build_farm.runtime.facts import address_of
from build_farm.runtime.launcher import Launcher
from build_farm.runtime.plans import Plans, is_due
from build_farm.runtime.selection import equals_stored

if TYPE_CHECKING:
    from build_farm.runtime.plans.plan import Plan

Grid = int | Sequence[int] | Callable[[dict[str, Any]], Sequence[int]]


class Route:
    """How one class of calls is launched."""

    def __init__(self, launcher: Launcher, gather: Callable[[Sequence[Any]], Sequence[Any]], settings: Config) -> None:
        self.launcher, self.gather, self.settings = launcher, gather, settings
        self.launches = itertools.count(1)
        # For its first launch with a fixed grid.
        self.warning = ""


class Kernel:
    def __init__(self, catalog: Catalog, config: Mapping[str, Any], entry_on: Callable[[int], EntryOnDevice]) -> None:
        self._catalog = catalog
        self._config = config
        self._entry_on = entry_on
        self._context = catalog.context
        self._devices: dict[int, _OnDevice] = {}
        self._plans = Plans(self._launch)
        self._execute = self._plans.executor
        self._on(self._context.device())

    def __getitem__(self, grid: Grid) -> Callable[..., None]:
        # A bound method is made and called in half the time of a partial, but cannot be bound to None.
        return MethodType(self._execute, () if grid is None else grid)

    def _on(self, device: int) -> "_OnDevice":
        return self._devices.setdefault(device, _OnDevice(self._catalog, device, self._entry_on(device), self._config))

    def _launch(self, grid: Any, /, *given: Any, **keywords: Any) -> None:
        """Launch by the general path, which accepts any call."""
        context, named = self._context, dict(keywords)
        device, stream = context.device(), named.pop("stream", None)
        on_device = self._devices.get(device) or self._on(device)
        arguments = on_device.bind(given, named) if named or len(given) != len(on_device.names) else given
        key = on_device.classify(arguments)
        route = on_device.routes.get(key) or on_device.route(key, arguments)
        if route.warning:
            self._warn_of_fixed_grid(route, grid)
        axes = grid(route.settings | dict(zip(on_device.names, arguments, strict=True))) if callable(grid) else grid
        axes = (axes,) if isinstance(axes, int) else axes
        handle = context.stream(device) if stream is None else stream_handle(stream)
        route.launcher.launch_with_workspace(axes, handle, route.gather(arguments))
        if is_due(route.launches):
            self._plans.add(on_device.plan(route, given, keywords, arguments))

    def _warn_of_fixed_grid(self, route: Route, grid: Any) -> None:
        if callable(grid):  # This route's plan would take a fixed grid too.
            self._execute = self._plan_only_grid_functions
            return
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
        ours = sum(1 for _ in itertools.takewhile(lambda module: module.startswith("build_farm."), callers))
        warnings.warn(route.warning, stacklevel=ours + 1)
        route.warning = ""

    def _plan_only_grid_functions(self, grid: Any, /, *given: Any, **keywords: Any) -> None:
        (self._plans.executor if callable(grid) else self._launch)(grid, *given, **keywords)


class _OnDevice:
    """The config's variants for one device's target, and which of them each class of arguments takes."""

    def __init__(self, catalog: Catalog, device: int, entry: EntryOnDevice, config: Mapping[str, Any]) -> None:
        self._catalog = catalog
        self._device = device
        self._target, self._what = entry.target, entry.what
        self._candidates = entry.with_config(config)
        self._parameters = self._candidates[0].kernel.parameters
        self._classifier = entry.classifier(self._candidates)
        self.classify = self._classifier.classify
        self.names = self._classifier.names
        self._passed = [next(p for p in self._parameters if p.name == name) for name in self.names]
        self._config = config
        self.settings = self._candidates[0].settings
        self.routes: dict[object, Route] = {}

    def bind(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        expected = f"It takes ({', '.join(self.names)}); constexprs go to release.kernel()."
        if len(arguments) > len(self.names):
            raise ArgumentError(f"{self._what} got {len(arguments)} arguments. {expected}")
        rest = []
        for parameter in self._passed[len(arguments) :]:
            if parameter.name in named:
                rest.append(named.pop(parameter.name))
            elif parameter.constexpr and parameter.name in self._config:
                rest.append(self._config[parameter.name])
            elif parameter.default and not isinstance(parameter.default.value, dict | list):
                rest.append(parameter.default.value)
            else:
                raise ArgumentError(f"{self._what} is missing the argument `{parameter.name}`. {expected}")
        for name, value in named.items():
            if name not in self.settings:
                hint = "it was given twice." if name in self.names else did_you_mean(name, self.names, expected)
                raise ArgumentError(f"{self._what} cannot take `{name}`: {hint}")
            if not equals_stored(value, self.settings[name]):
                built = show_value(self.settings[name])
                raise ArgumentError(f"{self._what} was chosen with {name}={built}, not {value!r}. {expected}")
        return (*arguments, *rest)

    def route(self, key: object, arguments: Sequence[Any]) -> Route:
        chosen = self._candidates[self._classifier.choose(key, arguments, self._what)]
        if chosen.variant is None:
            raise self._catalog.known_failure(self._what, chosen.dropped)
        settings = chosen.variant.specialization.settings(chosen.kernel) if chosen.dropped else self.settings
        changed = {p.name: settings[p.name] for p in self._parameters if chosen.dropped and p.name not in self.names}
        changed = {name: value for name, value in changed.items() if not agrees({name: value}, self.settings)}
        launcher = self._catalog.launcher(chosen.variant, self._target, self._device)
        address = partial(address_of, driver=self._catalog.context.driver)
        route = Route(launcher, launcher.gatherer(self._classifier.positions, address), settings)
        if changed:
            advice = "If the grid depends on that, pass a function."
            route.warning = f"{self._what} falls back to {show_config(changed)}. {advice}"
        self.routes[key] = route
        return route

    def plan(
        self, route: Route, given: Sequence[Any], keywords: Mapping[str, Any], arguments: Sequence[Any]
    ) -> "Plan | None":
        """`arguments` has one for each of `names`."""
        from build_farm.runtime.plans import plan

        names = [*self.names[: len(given)], *(name if name != "stream" else "" for name in keywords)]
        numbers = {name: at for at, name in enumerate(names) if name in self.names}
        guards = [
            self._classifier.guard(self.names.index(name), value)
            if name in numbers
            else plan.stream(value)
            if not name
            else plan.plain(value) and plan.same(value)
            for name, value in zip(names, (*given, *keywords.values()), strict=True)
        ]
        passed = (self._classifier.positions[at] for at in route.launcher.parameters)
        left_out = {name: value for name, value in zip(self.names, arguments, strict=True) if name not in numbers}
        return route.launcher.plan(
            given,
            keywords,
            guards,
            [(numbers.get(self.names[at]), arguments[at]) for at in passed],
            self._catalog.context,
            meta=route.settings | dict.fromkeys(self.names) | left_out,
            meta_names=tuple(name if name in numbers else None for name in names),
            takes_stream=True,
        )
