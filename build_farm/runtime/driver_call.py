"""The memory that one call of the driver reads: a launch configuration, and after it the kernel's arguments."""

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from build_farm.model.abi import DirectLaunch
from build_farm.runtime.drivers.base import Driver

# A launch configuration, the same for both vendors: the grid; block and LDS; the stream; the attributes.
CONFIG = "<3I20sQ88s"
STREAM_OFFSET = 32
# The arguments follow it at this offset, which is also the alignment that a tensor map needs.
ARGUMENTS_OFFSET = struct.calcsize(CONFIG)

# A prepared launch. It takes the grid's x, y and z and the stream, and returns the driver's status code.
Fire = Callable[[int, int, int, int], int]
# The memory, the function that launches from it, and what must live as long.
Buffer = tuple[memoryview, Fire, object]


class DriverCall(NamedTuple):
    """c_executor.c reads the first six fields."""

    entry_point: int
    takes_config: bool
    function: int
    cluster: int
    # The memory, but for the grid, the stream and the arguments that change.
    template: bytes
    # In the template, for each of the kernel's arguments.
    offsets: tuple[int, ...]
    # The `struct` code of each.
    codes: Sequence[str]
    driver: Driver
    # The entry point for Python to call, and the attributes to which the template points.
    kept: tuple[Any, object]

    @classmethod
    def of(
        cls, driver: Driver, function: int, launch: DirectLaunch, block: Sequence[int], codes: Sequence[str]
    ) -> "DriverCall":
        encoded = driver.attributes(launch)
        attributes = ctypes.create_string_buffer(b"".join(encoded))
        sizes = struct.pack("<4I", *block, launch.dynamic_lds_bytes)
        config = struct.pack(CONFIG, 0, 0, 0, sizes, 0, struct.pack("<QI", ctypes.addressof(attributes), len(encoded)))
        end = launch.offsets[-1] + struct.calcsize(f"<{codes[-1]}") if codes else 0
        offsets = tuple(ARGUMENTS_OFFSET + offset for offset in launch.offsets)
        entry_point, takes_config = driver.entry_point(launch)
        what = (function, launch.cluster, config + bytes(end), offsets, codes, driver, (entry_point, attributes))
        return cls(ctypes.cast(entry_point, ctypes.c_void_p).value or 0, takes_config, *what)

    def holding(self, constants: Mapping[int, Any]) -> "DriverCall":
        """Put these arguments, by their index, into the template."""
        template = bytearray(self.template)
        for at, value in constants.items():
            code = self.codes[at]
            struct.pack_into(f"<{code}", template, self.offsets[at], rounded(value, code))
        return self._replace(template=bytes(template))

    @staticmethod
    def integers(code: str) -> range | None:
        """The values of an integer's `struct` code."""
        if code not in tuple("bhiqBHIQ"):
            return None
        count = 1 << 8 * struct.calcsize(f"<{code}")
        return range(count) if code.isupper() else range(-count // 2, count // 2)

    def new_buffer(self) -> Buffer:
        space = ctypes.create_string_buffer(len(self.template) + ARGUMENTS_OFFSET)
        skip = -ctypes.addressof(space) % ARGUMENTS_OFFSET
        start = ctypes.addressof(space) + skip
        ctypes.memmove(start, self.template, len(self.template))
        parameters = (ctypes.c_void_p * len(self.offsets))(*[start + offset for offset in self.offsets])
        call = self.kept[0]
        config, function, values = map(ctypes.c_void_p.from_param, (start, self.function, ctypes.addressof(parameters)))
        first, second, third, lds = struct.unpack_from("<4I", self.template, 12)

        def with_config(x: int, y: int, z: int, stream: int) -> Any:
            return call(config, function, values, None)

        def with_sizes(x: int, y: int, z: int, stream: int) -> Any:
            return call(function, x, y, z, first, second, third, lds, ctypes.c_void_p(stream), values, None)

        return memoryview(space).cast("B")[skip:], with_config if self.takes_config else with_sizes, parameters


def rounded(value: Any, code: str) -> Any:
    """Round a float that overflows to infinity, as C does; `struct` raises instead."""
    return ctypes.c_float(value).value if code == "f" else value
