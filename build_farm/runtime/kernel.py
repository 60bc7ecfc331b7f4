"""`kernel[grid](...)`: one config of one entry, ready to launch."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MethodType
from typing import Any

from build_farm.model.errors import ArgumentError, KnownFailureError, did_you_mean
from build_farm.model.values import Config, agrees, show_config, show_value
from build_farm.runtime.argument_classes import EntryOnDevice
from build_farm.runtime.catalog import Catalog
from build_farm.runtime.devices import stream_handle
from build_farm.runtime.facts import address_of
from build_farm.runtime.launcher import Launcher
from build_farm.runtime.selection import names_value

Grid = int | Sequence[int] | Callable[[dict[str, Any]], Sequence[int]]
Route = tuple[Launcher, Callable[[Sequence[Any]], Sequence[Any]], Config]


# A call is tried against each in turn, so more of them would slow the rarer calls down.
_MOST_SHORTCUTS = 4


class Kernel:
    def __init__(
        self,
        catalog: Catalog,
        name: str,
        config: Mapping[str, Any],
        entries: dict[tuple[int, str], EntryOnDevice] | None = None,
    ) -> None:
        """`entries` is shared with the catalog's other kernels."""
        self._catalog = catalog
        self._name = name
        self._config = config
        self._entries = {} if entries is None else entries
        self._context = catalog.context
        self._devices: dict[int, _OnDevice] = {}
        self._shortened: set[object] = set()
        self._shortcuts: Callable[..., None] = self._launch
        self._entrance: Callable[..., None] = self._enter
        self._on(self._context.device())

    def __getitem__(self, grid: Grid) -> Callable[..., None]:
        # A bound method is made and called in half the time of a partial, but cannot be bound to None.
        return MethodType(self._entrance, () if grid is None else grid)

    def _enter(self, grid: Any, /, *arguments: Any, **named: Any) -> None:
        """So that a `kernel[grid]` which the caller keeps gets the shortcuts that are made later."""
        self._shortcuts(grid, *arguments, **named)

    def _on(self, device: int) -> "_OnDevice":
        key = (device, self._name)
        entry = self._entries.get(key) or self._entries.setdefault(key, EntryOnDevice(self._catalog, *key))
        return self._devices.setdefault(device, _OnDevice(self._catalog, device, entry, self._config))

    def _launch(self, grid: Any, /, *arguments: Any, stream: Any = None, **named: Any) -> None:
        """The general way, which takes any call."""
        context = self._context
        device = context.device()
        here = self._devices.get(device) or self._on(device)
        is_plain = not named and len(arguments) == len(here.names)
        if not is_plain:
            arguments = here.bind(arguments, named)
        key = here.classify(arguments)
        known = here.routes.get(key)
        launcher, gather, settings = known or here.route(key, arguments, grid)
        axes = grid(settings | dict(zip(here.names, arguments, strict=True))) if callable(grid) else grid
        axes = (axes,) if isinstance(axes, int) else axes
        handle = context.stream(device) if stream is None else stream_handle(stream)
        launcher.with_own_workspace(axes, handle, gather(arguments))
        # A class of call that comes twice is likely to come often.
        if known and is_plain and type(grid) in (int, tuple) and len(self._shortened) < _MOST_SHORTCUTS:
            rank = len(grid) if type(grid) is tuple else 0
            kind = (device, key, rank, *map(type, arguments))
            if kind not in self._shortened:
                self._shortened.add(kind)
                self._entrance = self._shortcuts = here.shortcut(launcher, arguments, rank, self._shortcuts)


class _OnDevice:
    """The config's variants for one device's target, and which of them each class of arguments takes."""

    def __init__(self, catalog: Catalog, device: int, entry: EntryOnDevice, config: Mapping[str, Any]) -> None:
        self._catalog = catalog
        self._device = device
        self._target, self._what = entry.target, entry.what
        self._candidates = entry.with_config(config)
        self._parameters = self._candidates[0].kernel.parameters
        self._classes = entry.classes(self._candidates)
        self.classify = self._classes.classify
        self.names = self._classes.names
        self.settings = self._candidates[0].settings
        self.routes: dict[object, Route] = {}

    def bind(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        expected = f"It takes ({', '.join(self.names)}); constexprs go to release.kernel()."
        if len(arguments) > len(self.names):
            raise ArgumentError(f"{self._what} got {len(arguments)} arguments. {expected}")
        rest = []
        for parameter in [p for p in self._parameters if not p.constexpr][len(arguments) :]:
            if parameter.name in named:
                rest.append(named.pop(parameter.name))
            elif parameter.default and not isinstance(parameter.default.value, dict | list):
                rest.append(parameter.default.value)
            else:
                raise ArgumentError(f"{self._what} lacks the argument `{parameter.name}`. {expected}")
        for name, value in named.items():
            if name not in self.settings:
                hint = "it was given twice." if name in self.names else did_you_mean(name, self.names, expected)
                raise ArgumentError(f"{self._what} cannot take `{name}`: {hint}")
            if not names_value(value, self.settings[name]):
                built = show_value(self.settings[name])
                raise ArgumentError(f"{self._what} was chosen with {name}={built}, not {value!r}. {expected}")
        return (*arguments, *rest)

    def route(self, key: object, arguments: Sequence[Any], grid: Any) -> Route:
        chosen = self._candidates[self._classes.choose(key, arguments, self._what)]
        if chosen.variant is None:
            assert chosen.dropped is not None
            raise KnownFailureError(f"{self._what} {self._catalog.why_dropped(chosen.dropped)}")
        settings = chosen.variant.specialization.settings(chosen.kernel) if chosen.dropped else self.settings
        changed = {p.name: settings[p.name] for p in self._parameters if p.constexpr and chosen.dropped}
        changed = {name: value for name, value in changed.items() if not agrees({name: value}, self.settings)}
        if changed and not callable(grid):
            import warnings

            message = (
                f"{self._what} falls back to {show_config(changed)}. If the grid depends on that, pass a function."
            )
            warnings.warn(message, stacklevel=4)
        launcher = self._catalog.launcher(chosen.variant, self._target, self._device)
        address = partial(address_of, driver=self._catalog.context.driver)
        self.routes[key] = launcher, launcher.gatherer(self._classes.positions, address), settings
        return self.routes[key]

    def shortcut(
        self, launcher: Launcher, arguments: Sequence[Any], rank: int, otherwise: Callable[..., None]
    ) -> Callable[..., None]:
        """A faster way for calls like this one, in front of `otherwise`; or just that, if there is none."""
        from build_farm.runtime.fast_path import FastPath

        shortcut = FastPath(self._classes)
        if not (launcher.is_plain and all(map(shortcut.add, arguments))):
            return otherwise
        return shortcut.launch(launcher, rank, self._catalog.context, self._device, otherwise)
