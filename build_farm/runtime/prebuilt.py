"""`kernel[grid](...)` for a prebuilt code object, whose arguments only its ELF describes."""

import ctypes
import numbers
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

from build_farm.model.abi import RawLaunch
from build_farm.model.errors import (
    AmbiguousVariantError,
    ArgumentError,
    NoVariantError,
    did_you_mean,
    listing,
)
from build_farm.model.release import Shard, ShardRef
from build_farm.runtime.catalog import Catalog, launch_of
from build_farm.runtime.devices import stream_handle
from build_farm.runtime.facts import address_of
from build_farm.runtime.selection import by_config, candidates_in

_FLOATS = {2: "<e", 4: "<f", 8: "<d"}


class PrebuiltKernel:
    def __init__(self, catalog: Catalog, name: str, config: Mapping[str, Any]) -> None:
        self._catalog = catalog
        self._on = cache(lambda device: _OnDevice(catalog, device, name, config))
        self._on(catalog.context.device())

    def __getitem__(self, grid: int | Sequence[int]) -> Callable[..., None]:
        return partial(self._launch, grid)

    def _launch(
        self,
        grid: Any,
        /,
        *values: Any,
        block: Any = None,
        dynamic_lds_bytes: Any = None,
        stream: Any = None,
        **named: Any,
    ) -> None:
        context = self._catalog.context
        on_device = self._on(device := context.device())
        if block is None and (block := on_device.block) is None:
            raise ArgumentError(
                f"{on_device.what} does not declare its work-group size. Pass block=, or set `block` in its entry."
            )
        lds = on_device.launch.dynamic_lds_bytes if dynamic_lds_bytes is None else dynamic_lds_bytes
        if not isinstance(lds, int) or not 0 <= lds < 2**31:
            raise ArgumentError(f"dynamic_lds_bytes= takes a number of bytes, not {lds!r}")
        sizes = (*_sizes(grid, "a grid"), *_sizes(block, "a block"))
        packed = on_device.pack(values, named)
        if all(sizes[:3]):
            handle = context.stream(device) if stream is None else stream_handle(stream)
            context.driver.launch(on_device.function, device, sizes, lds, handle, packed)


class _OnDevice:
    def __init__(self, catalog: Catalog, device: int, name: str, config: Mapping[str, Any]) -> None:
        entry, _, symbol = name.partition(":")
        target = catalog.shards_for(device)[0].target
        self.what = f"`{name}` on {target}"
        refs = [ref for ref in catalog.shards_for(device) if entry in ref.entries]
        shard = self._choose(catalog, refs, symbol or config.get("symbol"), config.get("file"))
        chosen = by_config(candidates_in(shard, entry), config, self.what)[0]
        if chosen.variant is None:
            raise catalog.known_failure(self.what, chosen.dropped)
        self.block = chosen.settings["block"]
        self.launch = launch_of(chosen.variant, RawLaunch)
        self.function = catalog.function(chosen.variant.built, self.launch, target, device)
        self._names = [parameter.name for parameter in shard.kernel.parameters]
        self._address = partial(address_of, driver=catalog.context.driver)

    def _choose(self, catalog: Catalog, refs: list[ShardRef], symbol: Any, file: Any) -> Shard:
        matching = [ref for ref in refs if symbol in (None, ref.name) and file in (None, ref.module)]
        if not matching:
            symbols = sorted({ref.name for ref in refs})
            by_file = file is not None and (symbol is None or symbol in symbols)
            given, names = (file, sorted(ref.module for ref in refs)) if by_file else (symbol, symbols)
            raise NoVariantError(
                f"{self.what} has no `{given}`; {did_you_mean(str(given), names, f'it has {listing(names)}.')}"
            )
        if len({(ref.name, ref.source) for ref in matching}) > 1:
            symbols = sorted({ref.name for ref in matching})
            how = f"ENTRY:SYMBOL, with one of {listing(symbols)}"
            how = how if len(symbols) > 1 else f"file=, with one of {listing(sorted(ref.module for ref in matching))}"
            raise AmbiguousVariantError(f"{self.what} has several kernels. Write {how}.")
        return catalog.shard(matching[0])

    def pack(self, values: Sequence[Any], named: Mapping[str, Any]) -> list[bytes]:
        rest = self._names[len(values) :]
        if len(values) > len(self._names) or named.keys() != set(rest):
            wrong = [f"lacks `{n}`" for n in rest if n not in named] + [
                f"cannot take `{n}`" for n in named if n not in rest
            ]
            how = listing(wrong, 3) if wrong else f"got {len(values)} arguments"
            raise ArgumentError(f"{self.what} {how}. It takes ({', '.join(self._names)}).")
        given = zip(self._names, (*values, *(named[name] for name in rest)), strict=True)
        return [
            bytes(int(code[:-1])) if code[-1] == "x" else self._packed(code, *next(given)) for code in self.launch.slots
        ]

    def _packed(self, code: str, name: str, value: Any) -> bytes:
        """Pack a value by its Python type, since hand-written metadata declares most arguments as `i32`."""
        size = struct.calcsize(code)
        is_pointer = value is None or isinstance(value, ctypes.c_void_p)
        is_pointer = is_pointer or hasattr(value, "data_ptr") or hasattr(value, "__cuda_array_interface__")
        try:
            if is_pointer and size == 8:
                return self._address(value).to_bytes(size, "little")
            if isinstance(value, numbers.Integral) and code != "f":
                return int(value).to_bytes(size, "little", signed=int(value) < 0)
            if isinstance(value, numbers.Real) and code != "P":
                return struct.pack(_FLOATS[size], value)
            if len(data := bytes(memoryview(value))) == size:
                return data
        except ArgumentError:
            raise
        except (OverflowError, TypeError, KeyError):
            pass
        wanted = "a tensor or an address" if code == "P" else f"a number that fits in {size} bytes, or that many bytes"
        raise ArgumentError(f"{self.what} takes {wanted} for `{name}`, not {repr(value)[:80]}")


def _sizes(value: Any, what: str) -> list[int]:
    try:
        sizes = list(map(operator.index, value if isinstance(value, Sequence) else [value]))
    except TypeError:
        sizes = []
    if not 1 <= len(sizes) <= 3 or not all(0 <= size < 2**31 for size in sizes):
        raise ArgumentError(f"{what} must be one to three integers, not {value!r}")
    return [*sizes, 1, 1][:3]
