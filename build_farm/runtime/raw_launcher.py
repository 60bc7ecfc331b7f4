"""One variant of a C++ or assembly kernel, loaded on one device: it converts arguments, and calls the driver."""

import struct
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from build_farm.model.abi import POINTER, RawLaunch, code_of
from build_farm.model.arguments import parse_type
from build_farm.model.errors import ArgumentError
from build_farm.runtime.conversions import REFUSALS, converter
from build_farm.runtime.driver_call import DriverCall
from build_farm.runtime.drivers.base import Driver
from build_farm.runtime.facts import address_of

if TYPE_CHECKING:
    from build_farm.runtime.plans.plan import Guard, Plan

# A larger magnitude may overflow a `float`, so the general path checks it.
_MOST_FLOAT = 3.4e38


class RawLauncher:
    def __init__(
        self, driver: Driver, device: int, function: int, launch: RawLaunch, names: Sequence[str], what: str
    ) -> None:
        """`names` are for a launch that has none of its own. `what` names the kernel in messages."""
        self.launch = launch
        self.names = list(launch.names or names)
        # For each argument that is passed, its index among the kernel's parameters.
        self.parameters = range(len(self.names))
        self._what = what
        self._driver, self._device, self._function = driver, device, function
        codes = [code for code in launch.slots if not code.endswith("x")]
        address = partial(address_of, driver=driver)
        types = self._types = launch.types or [""] * len(codes)
        self._converters = [converter(code, type_, address) for code, type_ in zip(codes, types, strict=True)]
        self._padding = [(at, bytes(int(code[:-1]))) for at, code in enumerate(launch.slots) if code.endswith("x")]

    def __call__(self, sizes: Sequence[int], lds_bytes: int, stream: int, values: Sequence[Any]) -> None:
        """`sizes` are the grid's x, y and z, then the block's."""
        packed: list[bytes] = []
        for (convert, wanted), value in zip(self._converters, values, strict=True):
            try:
                packed.append(convert(value))
            except REFUSALS:
                shown = f"a tensor of {value.dtype}" if _is_tensor(value) else repr(value)[:80]
                raise ArgumentError(
                    f"{self._what} takes {wanted} for `{self.names[len(packed)]}`, not {shown}"
                ) from None
        for at, zeros in self._padding:
            packed.insert(at, zeros)
        if sizes[0] and sizes[1] and sizes[2]:
            self._driver.launch(self._function, self._device, sizes, lds_bytes, stream, packed)

    def on_grid(self, x: int, y: int, z: int) -> Callable[[int, Sequence[Any]], None]:
        """Return a function of the stream and the values that launches on a fixed grid, with the entry's block."""
        return partial(self, (x, y, z, *self.launch.block, 1, 1)[:6], self.launch.dynamic_lds_bytes)

    def plan(
        self,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        guards: "Sequence[Guard | None]",
        passed: Sequence[tuple[int | None, Any]],
        context: Any,
        block: Sequence[int] = (),
        lds_bytes: int | None = None,
        **rest: Any,
    ) -> "Plan | None":
        """See `make_plan`. The guards are narrowed to what needs no conversion; any other value must stay the same."""
        from build_farm.runtime.plans import plan

        guards, codes, filled = list(guards), [], list[tuple[int | None, Any]]()
        remaining = zip(passed, self._converters, self._types, strict=True)
        for slot in self.launch.slots:
            codes.append(f"{struct.calcsize(slot)}s")
            if slot.endswith("x"):
                filled.append((None, b""))
                continue
            (number, value), (convert, _), text = next(remaining)
            type_ = parse_type(text) if text and not text.startswith("bytes") else None
            if number is not None and (guard := guards[number]):
                if guard.kind == plan.TENSOR:
                    codes[-1], guard = POINTER, guard._replace(aligned=1) if type_ and type_.aligned else guard
                elif guard.kind == plan.INTEGER and type_ and type_.kind == "integer":
                    codes[-1], guard = code_of(type_), guard._replace(aligned=1) if type_.aligned else guard
                elif guard.kind == plan.REAL and type_ and type_.kind == "float" and code_of(type_) in "fd":
                    codes[-1], guard = code_of(type_), plan.real(value, (-_MOST_FLOAT, _MOST_FLOAT))
                    guard = guard if abs(value) < _MOST_FLOAT else plan.same(value)
                else:
                    guard = plan.same(value)
                guards[number] = guard
            filled.append((number, convert(value) if codes[-1].endswith("s") else value))
        launch = self.launch if lds_bytes is None else replace(self.launch, dynamic_lds_bytes=lds_bytes)
        call = DriverCall.of(self._driver, self._function, launch, (*(block or launch.block), 1, 1)[:3], codes)
        return plan.make_plan(arguments, keywords, guards, call, filled, self._device, context, **rest)


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "dtype") and (hasattr(value, "data_ptr") or hasattr(value, "__cuda_array_interface__"))
