"""A Triton driver that answers for a target with no GPU behind it. Libraries ask it questions at import."""

import importlib
from types import SimpleNamespace
from typing import Any

import triton

from build_farm.model.targets import Target
from build_farm.toolchains.triton.kernels import gpu_target


class VirtualDriver:
    def __init__(self, target: Target) -> None:
        self._target = target
        self.utils = SimpleNamespace(get_device_properties=self._properties)

    def _properties(self, device: int) -> dict[str, Any]:
        target = self._target
        properties = {"max_shared_mem": target.lds_bytes, "warpSize": target.wave_size, "arch": target.name}
        properties |= {"max_num_regs": 65536 if target.backend == "cuda" else 131072, "max_threads_per_sm": 2048}
        return properties | ({"multiprocessor_count": target.compute_units} if target.compute_units else {})

    def get_current_target(self) -> Any:
        return gpu_target(self._target.name, self._target.wave_size)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        return importlib.import_module("torch").device("cuda", 0)

    def get_device_interface(self) -> Any:
        return importlib.import_module("torch").cuda

    def get_benchmarker(self) -> Any:
        return triton.testing.do_bench


def emulate(target: Target) -> None:
    triton.runtime.driver.set_active(VirtualDriver(target))
