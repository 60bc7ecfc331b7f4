"""One variant, loaded on one device: it packs arguments as the ELF lays them out, and calls the driver."""

import ctypes
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from build_farm.model import abi
from build_farm.model.abi import TypedLaunch
from build_farm.model.arguments import Argument, Constant, parse_type
from build_farm.model.errors import ArgumentError, DamagedStoreError, DriverError
from build_farm.runtime.driver_call import CONFIG, Buffer, DriverCall, rounded
from build_farm.runtime.drivers.base import Driver

if TYPE_CHECKING:
    from build_farm.runtime.plans.plan import Guard, Plan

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
        self._call = DriverCall.of(driver, function, launch, (launch.threads, 1, 1), slots.codes)
        _, _, _, self._block, _, self._tail = struct.unpack_from(CONFIG, self._call.template)
        # Each launch under way has a buffer to itself, so threads need no lock.
        self._idle: list[Buffer] = []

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

    def plan(
        self,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        guards: "Sequence[Guard | None]",
        passed: Sequence[tuple[int | None, Any]],
        context: Any,
        **rest: Any,
    ) -> "Plan | None":
        """See `make_plan`. There is none unless each argument fills one slot as it is, and there is no workspace."""
        from build_farm.runtime.plans.plan import make_plan

        if not self._slots.is_flat or self.launch.workspace_bytes:
            return None
        return make_plan(arguments, keywords, guards, self._call, passed, self._device, context, **rest)

    def workspace_bytes(self, grid: Sequence[int]) -> int:
        x, y, z = (*grid, 1, 1)[:3]
        return x * y * z * self.launch.cluster * self.launch.workspace_bytes

    def on_grid(self, x: int, y: int, z: int) -> Callable[[int, Sequence[Any]], None]:
        """Return a function of the stream and the values that launches on a fixed grid."""
        return partial(self.launch_with_workspace, (x, y, z))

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
            held = self._call.new_buffer()
        buffer, fire, _ = held
        try:
            x, y, z = operator.index(x), operator.index(y), operator.index(z)
            config = (x * self.launch.cluster, y, z, self._block, stream, self._tail)
            try:
                self._layout.pack_into(buffer, 0, *config, *values, workspace, 0)
            except OverflowError:
                self._layout.pack_into(buffer, 0, *config, *map(rounded, values, self._slots.codes), workspace, 0)
        except (struct.error, TypeError, OverflowError) as error:
            raise ArgumentError(f"{self.launch.symbol} cannot take the grid {grid!r} or an argument: {error}") from None
        if x and y and z and (status := fire(x, y, z, stream)):
            # A thread that has not used the GPU before lacks a context.
            status = fire(x, y, z, stream) if self._driver.attach(self._device) else status
            if status:
                why = self._driver.describe(status)
                raise DriverError(f"launching {self.launch.symbol} on the grid {(x, y, z)} failed: {why}")
        self._idle.append(held)


def _layout(codes: Sequence[str], offsets: Sequence[int]) -> struct.Struct:
    text, end = CONFIG, 0
    for code, offset in zip(codes, offsets, strict=False):
        text += f"{offset - end}x{code}"
        end = offset + struct.calcsize(f"<{code}")
    if len(codes) != len(offsets) or "-" in text:
        raise DamagedStoreError("a variant's argument offsets do not fit its types. Build the release again.")
    return struct.Struct(text)


def _bf16(number: float) -> int:
    """Convert to bf16 by truncation, as the JIT's launcher does."""
    return int.from_bytes(bytes(ctypes.c_float(number))[2:], "little")
