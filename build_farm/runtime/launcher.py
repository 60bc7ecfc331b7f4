"""One variant, loaded on one device: it packs arguments as the ELF lays them out, and calls the driver."""

import ctypes
import operator
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from build_farm.model import abi
from build_farm.model.abi import TypedLaunch
from build_farm.model.arguments import Argument, Constant, parse_type
from build_farm.model.errors import ArgumentError, DamagedStoreError, DriverError
from build_farm.runtime.drivers.base import Driver, Fire

# A launch configuration, the same for both vendors: the grid; block and LDS; the stream; the attributes.
_CONFIG = "<3I20sQ88s"
# The arguments follow it at this offset, which is also the alignment that a tensor map needs.
_ARGUMENTS = struct.calcsize(_CONFIG)

Address = Callable[[Any], int]


class _Slots:
    """The packed layout of a list of argument types. A kernel's configs share it."""

    def __init__(self, arguments: Sequence[Argument], launch: TypedLaunch) -> None:
        self.passed = abi.passed(arguments, launch.descriptors)
        self.codes = abi.slot_codes(self.passed)
        self.layout = _layout(self.codes, launch.offsets)
        self.parameters = [item.path[0] for item in self.passed]
        self.pointers = [at for at, item in enumerate(self.passed) if parse_type(item.type).kind == "pointer"]
        self.is_flat = all(len(p.path) == 1 and not p.descriptor and p.type != "bf16" for p in self.passed)


_SLOTS: dict[str, _Slots] = {}


class Launcher:
    def __init__(self, driver: Driver, device: int, function: int, arguments: Sequence[Argument], launch: TypedLaunch):
        self.function = function
        self.launch = launch
        self._driver = driver
        self._device = device
        key = repr(([None if isinstance(it, Constant) else it for it in arguments], launch.descriptors, launch.offsets))
        slots = self._slots = _SLOTS.get(key) or _SLOTS.setdefault(key, _Slots(arguments, launch))
        self._layout = slots.layout
        # For each argument that is passed, its index among the kernel's parameters.
        self.parameters = slots.parameters
        # Each argument fills one slot with no conversion, and there is no workspace.
        self.is_plain = slots.is_flat and not launch.workspace_bytes
        attributes = driver.attributes(launch)
        self._attributes = ctypes.create_string_buffer(b"".join(attributes))
        self._block = struct.pack("<4I", launch.threads, 1, 1, launch.dynamic_lds_bytes)
        self._tail = struct.pack("<QI", ctypes.addressof(self._attributes), len(attributes))
        # Each launch under way has a buffer to itself, so threads need no lock.
        self._idle: list[tuple[memoryview, Fire, object]] = []

    def gatherer(self, positions: Sequence[int], address: Address) -> Callable[[Sequence[Any]], Sequence[Any]]:
        """Return a function from a call's arguments to the slots' values. Parameter i is at `positions[i]`."""
        passed, pointers, driver = self._slots.passed, self._slots.pointers, self._driver
        if len(passed) > 1 and self._slots.is_flat:
            pick = operator.itemgetter(*[positions[at] for at in self.parameters])

            def gather_flat(arguments: Sequence[Any]) -> Sequence[Any]:
                values = list(pick(arguments))
                for at in pointers:
                    values[at] = address(values[at])
                return values

            return gather_flat

        from build_farm.runtime import descriptors

        def gather(arguments: Sequence[Any]) -> Sequence[Any]:
            values: list[Any] = []
            for at, item in enumerate(passed):
                value = arguments[positions[item.path[0]]]
                for index in item.path[1:]:
                    value = value[index]
                if item.descriptor:
                    driver.attach(self._device)
                    values += descriptors.expand(item.descriptor, value, address(value.base), driver)
                else:
                    values.append(address(value) if at in pointers else _bf16(value) if item.type == "bf16" else value)
            return values

        return gather

    def packing(self) -> tuple[Callable[..., None], bytes, bytes, list[tuple[memoryview, Fire, object]]]:
        """Return what a fast path needs to launch: the packer, the config's fixed parts, and the buffers."""
        return self._layout.pack_into, self._block, self._tail, self._idle

    def workspace_bytes(self, grid: Sequence[int]) -> int:
        x, y, z = (*grid, 1, 1)[:3]
        return x * y * z * self.launch.cluster * self.launch.workspace_bytes

    def on_grid(self, x: int, y: int, z: int) -> Callable[[int, Sequence[Any]], None]:
        """Return a function of the stream and the values that launches on a fixed grid."""
        general = partial(self.launch_with_workspace, (x, y, z))
        if not (self.is_plain and x and y and z):
            return general
        (pack, block, tail, idle), first = self.packing(), x * self.launch.cluster

        def launch(stream: int, values: Sequence[Any]) -> None:
            try:
                held = idle.pop()
                pack(held[0], 0, first, y, z, block, stream, tail, *values, 0, 0)
            except (IndexError, OverflowError, struct.error):
                return general(stream, values)
            if held[1](x, y, z, stream):
                return general(stream, values)
            idle.append(held)

        return launch

    def launch_with_workspace(self, grid: Sequence[int], stream: int, values: Sequence[Any]) -> None:
        """Launch, with any global scratch memory allocated and freed on the stream."""
        if not self.launch.workspace_bytes or not (size := self.workspace_bytes(grid)):
            self(grid, stream, values)
            return
        self._driver.attach(self._device)
        workspace = self._driver.allocate(size, stream)
        try:
            self(grid, stream, values, workspace)
        finally:
            self._driver.free(workspace, stream)

    def __call__(self, grid: Sequence[int], stream: int, values: Sequence[Any], workspace: int = 0) -> None:
        try:
            x, y, z = grid if len(grid) == 3 else (*grid, 1) if len(grid) == 2 else (*grid, 1, 1)
        except (TypeError, ValueError):
            raise ArgumentError(f"a grid must be one to three integers, not {grid!r}") from None
        try:
            held = self._idle.pop()
        except IndexError:
            held = self._new_buffer()
        buffer, fire, _ = held
        try:
            x, y, z = operator.index(x), operator.index(y), operator.index(z)
            config = (x * self.launch.cluster, y, z, self._block, stream, self._tail)
            try:
                self._layout.pack_into(buffer, 0, *config, *values, workspace, 0)
            except OverflowError:
                self._layout.pack_into(buffer, 0, *config, *self._rounded(values), workspace, 0)
        except (struct.error, TypeError, OverflowError) as error:
            raise ArgumentError(f"{self.launch.symbol} cannot take the grid {grid!r} or an argument: {error}") from None
        if x and y and z and (status := fire(x, y, z, stream)):
            # A thread that has not used the GPU before lacks a context.
            status = fire(x, y, z, stream) if self._driver.attach(self._device) else status
            if status:
                why = self._driver.describe(status)
                raise DriverError(f"launching {self.launch.symbol} on the grid {(x, y, z)} failed: {why}")
        self._idle.append(held)

    def _rounded(self, values: Sequence[Any]) -> list[Any]:
        """Round floats that overflow to infinity, as C does; `struct` raises instead."""
        pairs = zip(values, self._slots.codes, strict=False)
        return [ctypes.c_float(value).value if code == "f" else value for value, code in pairs]

    def _new_buffer(self) -> tuple[memoryview, Fire, object]:
        space = ctypes.create_string_buffer(self._layout.size + _ARGUMENTS)
        skip = -ctypes.addressof(space) % _ARGUMENTS
        start, offsets = ctypes.addressof(space) + skip, self.launch.offsets
        parameters = (ctypes.c_void_p * len(offsets))(*[start + _ARGUMENTS + offset for offset in offsets])
        fire = self._driver.firing(self.function, self.launch, start, ctypes.addressof(parameters))
        return memoryview(space).cast("B")[skip:], fire, parameters


def _layout(codes: Sequence[str], offsets: Sequence[int]) -> struct.Struct:
    text, end = _CONFIG, 0
    for code, offset in zip(codes, offsets, strict=False):
        text += f"{offset - end}x{code}"
        end = offset + struct.calcsize(f"<{code}")
    if len(codes) != len(offsets) or "-" in text:
        raise DamagedStoreError("a variant's argument offsets do not fit its types. Build the release again.")
    return struct.Struct(text)


def _bf16(number: float) -> int:
    """Convert to bf16 by truncation, as the JIT's launcher does."""
    return int.from_bytes(bytes(ctypes.c_float(number))[2:], "little")
