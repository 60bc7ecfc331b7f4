"""A Triton driver that calls the GPU's library directly. Triton's own driver compiles a C shim when it is created."""

import importlib
import sys
import time
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

from triton.backends import backends

from build_farm.model.targets import backend_of, version_of, wave_size_of
from build_farm.runtime.devices import torch_cuda
from build_farm.runtime.drivers.libraries import package_files
from build_farm.serving.session import SESSION
from build_farm.toolchains.triton.kernels import gpu_target
from build_farm.toolchains.triton.serve import guards

_TIMED_RUNS = 10


class _Utilities:
    def __init__(self, driver: "_DriverOverrides") -> None:
        self._driver = driver

    def get_device_properties(self, device: int) -> dict[str, Any]:
        return SESSION.context.driver.properties(device)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: getattr(self._driver.original(f"utils.{name}").utils, name)(*args, **kwargs)


class _DriverOverrides:
    """Mixed into the vendor's driver class, which Triton's launchers test for."""

    def __init__(self) -> None:
        self.utils = _Utilities(self)

    def original(self, need: str) -> Any:
        guards.check_shim(f"driver.active.{need}")
        return self._original

    @cached_property
    def _original(self) -> Any:
        return type(self).__bases__[1]()

    def launcher_cls(self, *args: Any, **kwargs: Any) -> Any:
        return self.original("launcher_cls").launcher_cls(*args, **kwargs)

    def get_current_device(self) -> int:
        return SESSION.context.device()

    def set_current_device(self, device: int) -> None:
        (cuda.set_device if (cuda := torch_cuda()) else SESSION.context.driver.set_device)(device)

    def get_current_stream(self, device: int | None = None) -> int:
        return SESSION.context.stream(SESSION.context.device() if device is None else device)

    def get_current_target(self) -> Any:
        return _gpu_target(SESSION.target(may_start=True))

    def get_device_capability(self, device: int | None = None) -> tuple[int, int]:
        name = SESSION.target(may_start=True) if device is None else SESSION.context.target(device)
        arch = _gpu_target(name).arch
        return divmod(arch, 10) if isinstance(arch, int) else version_of(arch)

    def get_benchmarker(self) -> Any:
        return importlib.import_module("triton.testing").do_bench if torch_cuda() else self._wall_clock_benchmark

    def _wall_clock_benchmark(self, call: Callable[[], object], *, quantiles: Sequence[float], **_: Any) -> list[float]:
        """Time a call without torch, whose events Triton's benchmarker needs."""
        times = []
        for _run in range(_TIMED_RUNS):
            started = time.perf_counter()
            call()
            SESSION.context.driver.synchronize()
            times.append((time.perf_counter() - started) * 1000)
        return [sorted(times)[_TIMED_RUNS // 2]] * len(quantiles)


@cache
def _gpu_target(name: str) -> Any:
    return gpu_target(name, wave_size_of(name))


def is_ours(driver: Any) -> bool:
    """Whether a driver's current device and stream are the session's."""
    return isinstance(driver, _DriverOverrides) and not vars(driver).keys() & {
        "get_current_device",
        "get_current_stream",
    }


def make_driver() -> Any:
    """As with Triton's own, making it imports a GPU build of torch, and does not start the driver if there is one."""
    if package_files("torch", "lib/libtorch_hip.so", "lib/libtorch_cuda.so"):
        importlib.import_module("torch")
    version = sys.modules["torch"].version if torch_cuda() else None
    built_for = [backend for backend in ("hip", "cuda") if getattr(version, backend, None)]
    backend = built_for[0] if built_for else backend_of(SESSION.target(may_start=True))
    vendor_driver = backends["amd" if backend == "hip" else "nvidia"].driver
    return type(vendor_driver.__name__, (_DriverOverrides, vendor_driver), {})()
