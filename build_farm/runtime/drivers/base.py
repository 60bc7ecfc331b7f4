"""The contract between the runtime and a vendor's driver library."""

import ctypes
import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any, ClassVar

from build_farm.model.abi import DirectLaunch
from build_farm.model.errors import DriverError
from build_farm.model.targets import Backend

COOPERATIVE, CLUSTER_DIMENSION = 2, 4
_ATTRIBUTE = struct.Struct("<I4x3I52x")
_DEVICE_POINTER = 3


def attribute(identifier: int, first: int, second: int = 0, third: int = 0) -> bytes:
    """Encode a launch attribute. HIP and CUDA use the same layout and identifiers."""
    return _ATTRIBUTE.pack(identifier, first, second, third)


class Driver(ABC):
    """A vendor's driver library. It is thread-safe, and a call that fails raises DriverError."""

    backend: ClassVar[Backend]
    # This vendor's names for the functions whose signatures are the same in HIP and CUDA.
    _names: ClassVar[dict[str, str]]
    # By the handle of a loaded function.
    _modules: ClassVar[dict[int, int]] = {}

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._call(self._names["init"], 0)
        if not self.device_count():
            raise DriverError("the driver reports no GPU")

    @property
    def path(self) -> str:
        """The library's name, as it was loaded."""
        return self._library._name

    def device_count(self) -> int:
        return self._get(c_int, self._names["count"])

    def synchronize(self) -> None:
        self._call(self._names["synchronize"])

    @abstractmethod
    def set_device(self, device: int) -> None:
        """Make `device` the calling thread's current device."""

    @abstractmethod
    def current_device(self) -> int:
        """The calling thread's current device, which is 0 until one is set."""

    @abstractmethod
    def architecture(self, device: int) -> str:
        """The device's architecture as the driver reports it, such as `gfx942:xnack-` or `sm_90`."""

    @abstractmethod
    def properties(self, device: int) -> dict[str, Any]:
        """The device's properties, under Triton's names for them."""

    @abstractmethod
    def load(self, code: bytes, launch: DirectLaunch, device: int) -> int:
        """Load a code object on `device`, which must be current, and return the kernel's handle. It stays loaded."""

    @abstractmethod
    def attributes(self, launch: DirectLaunch) -> list[bytes]:
        """The encoded attributes that belong in this launch's configuration."""

    @abstractmethod
    def entry_point(self, launch: DirectLaunch) -> tuple[Any, bool]:
        """The function that starts this launch, and whether it takes a launch configuration or each of its fields."""

    @abstractmethod
    def describe(self, status: int) -> str:
        """The driver's message for a status code."""

    def attach(self, device: int) -> bool:
        """Give the calling thread a context on `device`, if the vendor needs one. Return whether it lacked one."""
        return False

    def device_address(self, address: int) -> int | None:
        """The GPU's address for host or device memory, or None if the GPU cannot access it."""
        mapped = c_void_p()
        status = self._function(self._names["pointer"])(byref(mapped), _DEVICE_POINTER, c_void_p(address))
        return None if status else mapped.value

    def launch(
        self, function: int, device: int, sizes: Sequence[int], lds_bytes: int, stream: int, arguments: Sequence[bytes]
    ) -> None:
        """Launch with raw argument bytes and no attributes. `sizes` is the grid's x, y and z, then the block's."""
        self.attach(device)
        values = (c_char_p * len(arguments))(*arguments)
        self._call(self._names["launch"], c_void_p(function), *sizes, lds_bytes, c_void_p(stream), values, None)

    def allocate(self, size: int, stream: int) -> int:
        return self._get(c_void_p, self._names["allocate"], c_size_t(size), c_void_p(stream))

    def free(self, address: int, stream: int) -> None:
        self._call(self._names["free"], c_void_p(address), c_void_p(stream))

    def module_of(self, function: int) -> int:
        """The handle of the module that `load` made for this function."""
        return self._modules.get(function, function)

    def _load_function(self, code: bytes, symbol: str) -> int:
        module = self._get(c_void_p, self._names["module"], code)
        function = self._get(c_void_p, self._names["function"], c_void_p(module), symbol.encode())
        self._modules[function] = module
        return function

    def _function(self, name: str) -> Any:
        try:
            return getattr(self._library, name)
        except AttributeError:
            raise DriverError(
                f"{name} not found in {self._library._name}: it is too old, or not a GPU driver"
            ) from None

    def _call(self, name: str, *arguments: object) -> None:
        if status := self._function(name)(*arguments):
            raise DriverError(f"{name} failed: {self.describe(status)}")

    def _get(self, kind: Any, name: str, *arguments: object) -> int:
        """Call a function that returns its result through its first argument."""
        result = kind()
        self._call(name, byref(result), *arguments)
        return result.value or 0
