"""`kernel[grid](...)`: one config of one entry, ready to launch."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from build_farm.model.arguments import ALIGNMENT, SMALL_BYTES, Constant, leaves, parse_type
from build_farm.model.errors import (
    AmbiguousVariantError,
    ArgumentError,
    KnownFailureError,
    NoVariantError,
    WrongDeviceError,
    did_you_mean,
    listing,
)
from build_farm.model.values import Config, agrees, show_config, show_value
from build_farm.runtime.catalog import Catalog
from build_farm.runtime.devices import stream_handle
from build_farm.runtime.facts import address_of, fact_of, integer_range
from build_farm.runtime.launcher import Launcher
from build_farm.runtime.selection import by_arguments, by_config, candidates_in, names_value

Grid = int | Sequence[int] | Callable[[dict[str, Any]], Sequence[int]]
Route = tuple[Launcher, Callable[[Sequence[Any]], Sequence[Any]], Config]


class Kernel:
    def __init__(self, catalog: Catalog, name: str, config: Mapping[str, Any]) -> None:
        self._catalog = catalog
        self._name = name
        self._config = config
        self._context = catalog.context
        self._devices: dict[int, _OnDevice] = {}
        self._on(self._context.device())

    def __getitem__(self, grid: Grid) -> Callable[..., None]:
        return partial(self._launch, (grid,) if isinstance(grid, int) else grid)

    def _on(self, device: int) -> "_OnDevice":
        return self._devices.setdefault(device, _OnDevice(self._catalog, device, self._name, self._config))

    def _launch(self, grid: Any, /, *arguments: Any, stream: Any = None, **named: Any) -> None:
        context = self._context
        device = context.device()
        here = self._devices.get(device) or self._on(device)
        if named or len(arguments) != len(here.names):
            arguments = here.bind(arguments, named)
        key = here.classify(arguments)
        launcher, gather, settings = here.routes.get(key) or here.route(key, arguments, grid)
        if callable(grid):
            grid = grid(settings | dict(zip(here.names, arguments, strict=True)))
        handle = context.stream(device) if stream is None else stream_handle(stream)
        if not launcher.launch.workspace_bytes or not (size := launcher.workspace_bytes(grid)):
            launcher(grid, handle, gather(arguments))
            return
        driver = context.driver
        driver.attach(device)
        workspace = driver.allocate(size, handle)
        try:
            launcher(grid, handle, gather(arguments), workspace)
        finally:
            driver.free(workspace, handle)


class _OnDevice:
    """The config's variants for one device's target, and which of them each class of arguments takes."""

    def __init__(self, catalog: Catalog, device: int, name: str, config: Mapping[str, Any]) -> None:
        self._catalog = catalog
        self._device = device
        refs = catalog.shards_for(device)
        self._target = refs[0].target
        self._what = f"`{name}` on {self._target}"
        name, _, function = name.partition(":")
        shards = (catalog.shard(ref) for ref in refs if name in ref.entries)
        candidates = [candidate for shard in shards for candidate in candidates_in(shard, name)]
        if not candidates:
            elsewhere = listing(ref.target for ref in catalog.root.shards if name in ref.entries)
            raise WrongDeviceError(
                f"GPU {device} is a {self._target}, and {catalog} holds `{name}` only for {elsewhere}."
            )
        functions = listing(sorted(f"{name}:{candidate.kernel.name}" for candidate in candidates))
        candidates = [candidate for candidate in candidates if function in ("", candidate.kernel.name)]
        if not candidates:
            raise NoVariantError(f"there is no {self._what}. The release holds {functions}.")
        if len({candidate.kernel.source for candidate in candidates}) > 1:
            raise AmbiguousVariantError(f"{self._what} has several kernels. Name one of {functions}.")
        self._candidates = by_config(candidates, config, self._what)
        self._parameters = self._candidates[0].kernel.parameters
        self.settings = self._candidates[0].settings
        self.names = list(self._candidates[0].runtime_arguments)
        self.routes: dict[object, Route] = {}

        found = [leaf for c in self._candidates for _, leaf in leaves(list(c.runtime_arguments.values()))]
        self._literals = {
            leaf.value for leaf in found if isinstance(leaf, Constant) and type(leaf.value) in (int, float)
        }
        types = (parse_type(leaf) for leaf in found if isinstance(leaf, str))
        ranges = [integer_range("u64"), *(integer_range(t.element) for t in types if t.kind == "integer")]
        self._fits_all = min(item.stop for item in ranges)
        self._has_sizes = self._target.startswith("gfx")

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

    def classify(self, arguments: Sequence[Any]) -> tuple[object, ...]:
        """Equal for calls that `by_arguments` cannot tell apart, and far cheaper than it."""
        tensor = getattr(sys.modules.get("torch"), "Tensor", None)
        key: list[object] = []
        for value in arguments:
            kind = type(value)
            if kind is tensor:
                small = self._has_sizes and value.untyped_storage().nbytes() <= SMALL_BYTES
                key.append((value.dtype, not value.data_ptr() % ALIGNMENT, small))
            elif kind is int and 0 <= value < self._fits_all and value not in self._literals:
                key.append(not value % ALIGNMENT)
            elif kind is float and value not in self._literals and value - value == 0:
                key.append(float)
            else:
                key.append(self._rare_class(value))
        return tuple(key)

    def _rare_class(self, value: Any) -> object:
        if isinstance(value, tuple):
            return "tuple", self.classify(value)
        fact = fact_of(value)
        if fact.kind == "integer" and fact.value not in self._literals:
            return "integer", fact.aligned, fact.value < 0, max(fact.value, ~fact.value).bit_length()
        if fact.kind == "float":
            return repr(fact.value) if fact.value in self._literals or fact.value - fact.value else float
        return fact

    def route(self, key: object, arguments: Sequence[Any], grid: Any) -> Route:
        chosen = by_arguments(self._candidates, list(map(fact_of, arguments)), self._what)
        if chosen.variant is None:
            assert chosen.dropped is not None
            raise KnownFailureError(f"{self._what} {self._catalog.why_dropped(chosen.dropped)}")
        settings = chosen.variant.specialization.settings(chosen.kernel)
        changed = {p.name: settings[p.name] for p in self._parameters if p.constexpr}
        changed = {name: value for name, value in changed.items() if not agrees({name: value}, self.settings)}
        if changed and not callable(grid):
            import warnings

            message = (
                f"{self._what} falls back to {show_config(changed)}. If the grid depends on that, pass a function."
            )
            warnings.warn(message, stacklevel=3)
        launcher = self._catalog.launcher(chosen.variant, self._target, self._device)
        positions = [-1 if p.constexpr else self.names.index(p.name) for p in self._parameters]
        address = partial(address_of, driver=self._catalog.context.driver)
        self.routes[key] = launcher, launcher.gatherer(positions, address), settings
        return self.routes[key]
