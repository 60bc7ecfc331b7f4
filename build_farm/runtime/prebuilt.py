"""`kernel[grid](...)` for a C++ kernel or a prebuilt code object."""

import itertools
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from build_farm.model.cpp_names import is_named, split_function
from build_farm.model.errors import (
    AmbiguousVariantError,
    ArgumentError,
    NoVariantError,
    did_you_mean,
    listing,
)
from build_farm.model.release import Shard, ShardRef
from build_farm.model.values import show_config
from build_farm.runtime.catalog import Catalog
from build_farm.runtime.devices import stream_handle
from build_farm.runtime.kernel import Grid
from build_farm.runtime.plans import Plans, is_due
from build_farm.runtime.selection import by_config, candidates_in

if TYPE_CHECKING:
    from build_farm.runtime.plans.plan import Plan

# The keywords of a launch that are not the kernel's arguments.
_OPTIONS = ("block", "dynamic_lds_bytes", "stream")


class PrebuiltKernel:
    def __init__(self, catalog: Catalog, name: str, config: Mapping[str, Any]) -> None:
        self._catalog = catalog
        self._on = cache(lambda device: _OnDevice(catalog, device, name, config))
        self._plans = Plans(self._launch)
        self._on(catalog.context.device())

    def __getitem__(self, grid: Grid) -> Callable[..., None]:
        return partial(self._plans.executor, grid)

    def _launch(self, grid: Any, /, *given: Any, **keywords: Any) -> None:
        """Launch by the general path, which accepts any call."""
        context, values, named = self._catalog.context, given, dict(keywords)
        block, dynamic_lds_bytes, stream = (named.pop(name, None) for name in _OPTIONS)
        on_device = self._on(device := context.device())
        launcher = on_device.launcher
        if block is None and on_device.block is None:
            raise ArgumentError(
                f"{on_device.what} does not declare its work-group size. Pass block=, or set `block` in its entry."
            )
        lds = launcher.launch.dynamic_lds_bytes if dynamic_lds_bytes is None else dynamic_lds_bytes
        if not isinstance(lds, int) or not 0 <= lds < 2**31:
            raise ArgumentError(f"dynamic_lds_bytes= takes a number of bytes, not {lds!r}")
        if named or len(values) != len(launcher.names):
            values = on_device.bind(values, named)
        if callable(grid):
            grid = grid(on_device.settings | dict(zip(launcher.names, values, strict=True)))
        elif on_device.fallback:
            message = (
                f"{on_device.what} falls back to {on_device.fallback}. If the grid depends on that, pass a function."
            )
            on_device.fallback = ""
            warnings.warn(message, stacklevel=2)
        sizes = (*_sizes(grid, "a grid"), *((block is None and on_device.block) or _sizes(block, "a block")))
        launcher(sizes, lds, context.stream(device) if stream is None else stream_handle(stream), values)
        if is_due(on_device.launches):
            self._plans.add(on_device.plan(given, keywords, sizes[3:], lds))


class _OnDevice:
    def __init__(self, catalog: Catalog, device: int, name: str, config: Mapping[str, Any]) -> None:
        entry, _, symbol = name.partition(":")
        self._catalog = catalog
        self.what = f"`{name}` on {catalog.shards_for(device)[0].target}"
        refs = [ref for ref in catalog.shards_for(device) if entry in ref.entries]
        shard = self._choose(refs, symbol or config.get("symbol"), config.get("file"))
        chosen = by_config(candidates_in(shard, entry), config, self.what)[0]
        if chosen.variant is None:
            raise catalog.known_failure(self.what, chosen.dropped)
        self.settings = chosen.variant.specialization.settings(shard.kernel)
        self.block = self.settings["block"] and _sizes(self.settings["block"], "a block")
        # What a fallback changed, until the caller has been warned of it.
        self.fallback = show_config({key: it for key, it in self.settings.items() if it != chosen.settings[key]})
        self.launcher = catalog.raw_launcher(shard, chosen.variant, device, self.what)
        self.launches = itertools.count(1)

    def plan(self, given: Sequence[Any], keywords: Mapping[str, Any], block: Sequence[int], lds: int) -> "Plan | None":
        from build_farm.runtime.plans import plan

        names = [*self.launcher.names[: len(given)], *(None if name in _OPTIONS else name for name in keywords)]
        values = [*given, *keywords.values()]
        guards = [plan.plain(value) or plan.tensor(value, by_alignment=False, by_size=False) for value in values]
        for at, (name, value) in enumerate(keywords.items(), len(given)):
            if name in _OPTIONS:
                guards[at] = plan.stream(value) if name == "stream" else plan.plain(value) and plan.same(value)
        passed = [(names.index(name), values[names.index(name)]) for name in self.launcher.names]
        meta = {"meta": self.settings | dict.fromkeys(self.launcher.names), "meta_names": tuple(names)}
        context = self._catalog.context
        return self.launcher.plan(given, keywords, guards, passed, context, block, lds, takes_stream=True, **meta)

    def _choose(self, refs: list[ShardRef], symbol: Any, file: Any) -> Shard:
        named = [ref for ref in refs if symbol in (None, ref.name)]
        named = named or [ref for ref in refs if is_named(self._cpp_name(ref), str(symbol))]
        if not named:
            names = self._names(refs)
            short = {split_function(name)[0] for name in names}
            hint = did_you_mean(str(symbol), {*short, *(ref.name for ref in refs)}, f"it has {listing(names)}.")
            raise NoVariantError(f"{self.what} has no `{symbol}`; {hint}")
        matching = [ref for ref in named if file in (None, ref.module)]
        if not matching:
            files = sorted(ref.module for ref in refs)
            raise NoVariantError(
                f"{self.what} has no `{file}`; {did_you_mean(str(file), files, f'it has {listing(files)}.')}"
            )
        if len({(ref.name, ref.source) for ref in matching}) > 1:
            names = self._names(matching)
            how = f"ENTRY:SYMBOL, with one of {listing(names)}"
            how = how if len(names) > 1 else f"file=, with one of {listing(sorted(ref.module for ref in matching))}"
            raise AmbiguousVariantError(f"{self.what} has several kernels. Write {how}.")
        return self._catalog.shard(matching[0])

    def _cpp_name(self, ref: ShardRef) -> str:
        """The demangled name of a prebuilt kernel, or else its plain one."""
        variants = self._catalog.shard(ref).variants if ref.name.startswith("_Z") else ()
        return str(variants[0].origins[0].config.get("function", ref.name)) if variants else ref.name

    def _names(self, refs: list[ShardRef]) -> list[str]:
        return sorted(set(map(self._cpp_name, refs)))

    def bind(self, values: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
        names = self.launcher.names
        rest = names[len(values) :]
        if len(values) > len(names) or named.keys() != set(rest):
            wrong = [f"lacks `{n}`" for n in rest if n not in named] + [
                f"cannot take `{n}`" for n in named if n not in rest
            ]
            how = listing(wrong, 3) if wrong else f"got {len(values)} arguments"
            raise ArgumentError(f"{self.what} {how}. It takes ({', '.join(names)}).")
        return (*values, *(named[name] for name in rest))


def _sizes(value: Any, what: str) -> list[int]:
    try:
        sizes = list(map(operator.index, value if isinstance(value, tuple | Sequence) else [value]))
    except TypeError:
        sizes = []
    if not 1 <= len(sizes) <= 3 or min(sizes) < 0 or max(sizes) >= 2**31:
        raise ArgumentError(f"{what} must be one to three integers, not {value!r}")
    return [*sizes, 1, 1][:3]
