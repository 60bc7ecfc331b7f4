"""The driver for AMD GPUs: libamdhip64 of ROCm 6 or later."""

import ctypes
import struct
from ctypes import c_char_p, c_int
from typing import Any, ClassVar

from build_farm.model.abi import DirectLaunch
from build_farm.runtime.drivers.base import CLUSTER_DIMENSION, COOPERATIVE, Driver, attribute

# Offsets in hipDeviceProp_tR0600. Its layout is stable across releases, unlike HIP's attribute numbers.
PROPERTIES_BYTES = 1472
ARCHITECTURE_OFFSET = 1160
PROPERTY_OFFSETS = {
    "max_shared_mem": 296,
    "max_num_regs": 304,
    "warpSize": 308,
    "sm_clock_rate": 348,
    "multiprocessor_count": 388,
    "mem_clock_rate": 608,
    "mem_bus_width": 612,
    "max_threads_per_sm": 624,
    "cooperativeLaunch": 688,
}


class Hip(Driver):
    backend = "hip"
    _names: ClassVar = {
        "init": "hipInit",
        "count": "hipGetDeviceCount",
        "module": "hipModuleLoadData",
        "function": "hipModuleGetFunction",
        "launch": "hipModuleLaunchKernel",
        "pointer": "hipPointerGetAttribute",
        "allocate": "hipMallocAsync",
        "free": "hipFreeAsync",
        "synchronize": "hipDeviceSynchronize",
    }

    def __init__(self, library: ctypes.CDLL) -> None:
        super().__init__(library)
        # Keeps the images alive: HIP may read one as late as its kernel's first launch.
        self._images: list[bytes] = []

    def current_device(self) -> int:
        return self._get(c_int, "hipGetDevice")

    def set_device(self, device: int) -> None:
        self._call("hipSetDevice", device)

    def architecture(self, device: int) -> str:
        return str(self.properties(device)["arch"])

    def properties(self, device: int) -> dict[str, Any]:
        data = ctypes.create_string_buffer(PROPERTIES_BYTES)
        self._call("hipGetDevicePropertiesR0600", data, device)
        numbers = {name: struct.unpack_from("<i", data, at)[0] for name, at in PROPERTY_OFFSETS.items()}
        return numbers | {"arch": data.raw[ARCHITECTURE_OFFSET:].partition(b"\0")[0].decode()}

    def load(self, code: bytes, launch: DirectLaunch, device: int) -> int:
        self._images.append(code)
        return self._load_function(code, launch.symbol)

    def attributes(self, launch: DirectLaunch) -> list[bytes]:
        return [attribute(CLUSTER_DIMENSION, launch.cluster, 1, 1), attribute(COOPERATIVE, launch.cooperative)]

    def entry_point(self, launch: DirectLaunch) -> tuple[Any, bool]:
        if launch.cluster > 1:
            return self._function("hipDrvLaunchKernelEx"), True
        name = "hipModuleLaunchCooperativeKernel" if launch.cooperative else "hipModuleLaunchKernel"
        return self._function(name), False

    def device_address(self, address: int) -> int | None:
        mapped = super().device_address(address)
        if mapped is None:
            self._function("hipGetLastError")()  # Clear the error, or torch's next check would report it.
        return mapped

    def describe(self, status: int) -> str:
        error_string = self._function("hipGetErrorString")
        error_string.restype = c_char_p
        return f"{(error_string(status) or b'unknown error').decode()} ({status})"
