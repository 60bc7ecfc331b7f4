"""The runtime's driver for the virtual GPU. It loads and launches nothing."""

import ctypes
from collections.abc import Sequence
from typing import Any

from build_farm.model.abi import DirectLaunch
from build_farm.runtime.drivers.base import Driver
from build_farm.trace.gpu.products import Gpu

_HANDLE = 2**46


class VirtualRuntime(Driver):
    path = "the virtual GPU"

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        type(self).backend = gpu.target.backend

    def device_count(self) -> int:
        return self._gpu.count

    def set_device(self, device: int) -> None:
        self._gpu.current.index = device

    def current_device(self) -> int:
        return self._gpu.current.index

    def architecture(self, device: int) -> str:
        return self._gpu.architecture

    def properties(self, device: int) -> dict[str, Any]:
        return self._gpu.driver_properties()

    def load(self, code: bytes, launch: DirectLaunch, device: int) -> int:
        return _HANDLE

    def attributes(self, launch: DirectLaunch) -> list[bytes]:
        return []

    def entry_point(self, launch: DirectLaunch) -> tuple[Any, bool]:
        return ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0), True

    def describe(self, status: int) -> str:
        return f"status {status}"

    def device_address(self, address: int) -> int:
        return address

    def allocate(self, size: int, stream: int) -> int:
        return _HANDLE

    def synchronize(self) -> None:
        """Nothing runs."""

    def launch(
        self, function: int, device: int, sizes: Sequence[int], lds_bytes: int, stream: int, arguments: Sequence[bytes]
    ) -> None:
        """Nothing runs."""

    def free(self, address: int, stream: int) -> None:
        """Nothing was allocated."""
