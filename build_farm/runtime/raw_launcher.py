"""One variant of a C++ or assembly kernel, loaded on one device: it converts arguments, and calls the driver."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from build_farm.model.abi import RawLaunch
from build_farm.model.errors import ArgumentError
from build_farm.runtime.conversions import REFUSALS, converter
from build_farm.runtime.drivers.base import Driver
from build_farm.runtime.facts import address_of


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
        self._call = partial(driver.launch, function, device)
        codes = [code for code in launch.slots if not code.endswith("x")]
        address = partial(address_of, driver=driver)
        types = launch.types or [""] * len(codes)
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
            self._call(sizes, lds_bytes, stream, packed)

    def on_grid(self, x: int, y: int, z: int) -> Callable[[int, Sequence[Any]], None]:
        """Return a function of the stream and the values that launches on a fixed grid, with the entry's block."""
        return partial(self, (x, y, z, *self.launch.block, 1, 1)[:6], self.launch.dynamic_lds_bytes)


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "dtype") and (hasattr(value, "data_ptr") or hasattr(value, "__cuda_array_interface__"))
