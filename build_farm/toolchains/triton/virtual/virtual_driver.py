"""A Triton driver that answers for a target with no GPU behind it. Libraries ask it questions at import."""

import functools
import importlib
from typing import Any

import triton

from build_farm._patch import patch
from build_farm.elf import read_object
from build_farm.toolchains.triton.kernels import gpu_target
from build_farm.trace.gpu.products import Gpu

_HANDLE = 2**46


class _Utilities:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def get_device_properties(self, device: int) -> dict[str, Any]:
        return self._gpu.driver_properties()

    def load_binary(self, name: str, code: bytes, shared: int, device: int) -> tuple[int, int, int, int, int]:
        """Return handles, and the registers, spills and most threads that a driver would read from the code."""
        resources = read_object(code).entry_points[name].resources
        return _HANDLE, _HANDLE, resources.registers, resources.scratch_bytes // 4, resources.threads

    def unload_module(self, module: int) -> None:
        """Nothing was loaded."""


class VirtualDriver:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.utils = _Utilities(gpu)

    def get_current_target(self) -> Any:
        return gpu_target(self._gpu.target.name, self._gpu.target.wave_size)

    def get_current_device(self) -> int:
        return self._gpu.current.index

    def set_current_device(self, device: int) -> None:
        self._gpu.current.index = device

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_device_capability(self, device: int | None = None) -> tuple[int, int]:
        return self._gpu.capability

    def get_active_torch_device(self) -> Any:
        return importlib.import_module("torch").device("cuda", self.get_current_device())

    def get_device_interface(self) -> Any:
        return importlib.import_module("torch").cuda

    def get_benchmarker(self) -> Any:
        return importlib.import_module("triton.testing").do_bench

    def get_empty_cache_for_benchmark(self) -> None:
        return None

    def clear_cache(self, cache: None) -> None:
        """There is no cache."""

    def launcher_cls(self, source: Any, metadata: Any) -> Any:
        return lambda *args, **kwargs: None


def emulate(gpu: Gpu) -> None:
    driver = VirtualDriver(gpu)
    # A program may reset the active driver to the default one.
    patch(importlib.import_module("triton.runtime.driver"), "_create_driver", lambda: driver)
    triton.runtime.driver.set_active(driver)
    for name, backend in triton.backends.backends.items():
        backend.driver.is_active = staticmethod(functools.partial(bool, name == ("amd" if gpu.is_amd else "nvidia")))
