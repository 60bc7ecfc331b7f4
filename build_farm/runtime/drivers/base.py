"""The contract between the runtime and a vendor's driver library."""

import ctypes
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any, ClassVar

from build_farm.model.abi import DirectLaunch
from build_farm.model.errors import DriverError
from build_farm.model.targets import Backend

# Given the grid and the stream, it launches and returns the driver's status.
Fire = Callable[[int, int, int, int], int]

COOPERATIVE, CLUSTER_DIMENSION = 2, 4
_ATTRIBUTE = struct.Struct("<I4x3I52x")
_DEVICE_POINTER = 3


def attribute(identifier: int, first: int, second: int = 0, third: int = 0) -> bytes:
    """A launch attribute. HIP's have the layout and the numbers of CUDA's."""
    return _ATTRIBUTE.pack(identifier, first, second, third)


class Driver(ABC):
    """Safe from many threads. A call that the library refuses raises DriverError."""

    backend: ClassVar[Backend]
    # The names of the functions that both vendors have in the same form.
    _names: ClassVar[dict[str, str]]

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._call(self._names["init"], 0)
        if not self.device_count():
            raise DriverError("it sees no GPU")

    def device_count(self) -> int:
        return self._get(c_int, self._names["count"])

    def synchronize(self) -> None:
        self._call(self._names["synchronize"])

    @abstractmethod
    def set_device(self, device: int) -> None:
        """For this thread."""

    @abstractmethod
    def current_device(self) -> int: ...

    @abstractmethod
    def architecture(self, device: int) -> str:
        """As the driver spells it."""

    @abstractmethod
    def properties(self, device: int) -> dict[str, Any]:
        """Under the names that Triton gives them."""

    @abstractmethod
    def load(self, code: bytes, launch: DirectLaunch, device: int) -> int:
        """Load a code object on `device`, which is current, and return its function. It is never unloaded."""

    @abstractmethod
    def attributes(self, launch: DirectLaunch) -> list[bytes]: ...

    @abstractmethod
    def firing(self, function: int, launch: DirectLaunch, config: int, parameters: int) -> Fire:
        """`config` is the address of a launch configuration, and `parameters` that of the arguments' addresses."""

    @abstractmethod
    def describe(self, status: int) -> str: ...

    def attach(self, device: int) -> bool:
        """Give this thread what it needs in order to use `device`. True if it lacked that."""
        return False

    def device_address(self, address: int) -> int | None:
        """Where the GPU finds memory that may be the host's; None if it cannot reach it."""
        found = c_void_p()
        status = self._function(self._names["pointer"])(byref(found), _DEVICE_POINTER, c_void_p(address))
        return None if status else found.value

    def launch(
        self, function: int, device: int, sizes: Sequence[int], lds_bytes: int, stream: int, arguments: Sequence[bytes]
    ) -> None:
        """The plain way, for any block shape and any bytes. `sizes` are the grid's three and the block's three."""
        self.attach(device)
        values = (c_char_p * len(arguments))(*arguments)
        self._call(self._names["launch"], c_void_p(function), *sizes, lds_bytes, c_void_p(stream), values, None)

    def allocate(self, size: int, stream: int) -> int:
        return self._get(c_void_p, self._names["allocate"], c_size_t(size), c_void_p(stream))

    def free(self, address: int, stream: int) -> None:
        self._call(self._names["free"], c_void_p(address), c_void_p(stream))

    def _load_function(self, code: bytes, symbol: str) -> int:
        module = self._get(c_void_p, self._names["module"], code)
        return self._get(c_void_p, self._names["function"], c_void_p(module), symbol.encode())

    def _function(self, name: str) -> Any:
        try:
            return getattr(self._library, name)
        except AttributeError:
            raise DriverError(f"{self._library._name} has no {name}; it is too old, or no GPU driver") from None

    def _call(self, name: str, *arguments: object) -> None:
        if status := self._function(name)(*arguments):
            raise DriverError(f"{name} failed: {self.describe(status)}")

    def _get(self, kind: Any, name: str, *arguments: object) -> int:
        """Call a function that returns its result through its first argument."""
        result = kind()
        self._call(name, byref(result), *arguments)
        return result.value or 0
