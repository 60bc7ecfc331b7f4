"""The vendors' management libraries, `amdsmi` and `pynvml`. vLLM learns its platform from them."""

import importlib.machinery
import re
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

from build_farm.trace.branches import BRANCHES
from build_farm.trace.gpu.products import Facts, Gpu

_NVML_CALLS = re.compile(r"NVMLError|nvml[A-Z](?!\w*_t$)")


class Finder:
    """Takes the place of both libraries, and of the copies of `pynvml` that packages carry."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        is_ours = name == "amdsmi" if self._gpu.is_amd else name == "pynvml"
        # The other vendor's library, and a package's copy, exist only if they are installed.
        installed = importlib.machinery.PathFinder.find_spec(name, path) if _library(name) else None
        if not is_ours and not installed:
            return None
        return importlib.machinery.ModuleSpec(name, self, loader_state=installed)  # type: ignore[arg-type]

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        is_amdsmi, installed = module.__name__ == "amdsmi", module.__spec__.loader_state
        members = _amdsmi(self._gpu) if is_amdsmi else _pynvml(self._gpu)
        unanswered = _unanswered(members)
        # pynvml imports with no driver, and callers need its constants and structures.
        if installed and not is_amdsmi and installed.loader and not installed.submodule_search_locations:
            exec(installed.loader.get_code(module.__name__), vars(module))
            vars(module).update({name: unanswered(name) for name in vars(module) if _NVML_CALLS.match(name)})
        vars(module).update(members, __getattr__=unanswered)


def install(gpu: Gpu) -> None:
    sys.meta_path.insert(0, Finder(gpu))


def _library(module: str) -> str | None:
    return module if module == "amdsmi" else "pynvml" if module.rpartition(".")[2] == "pynvml" else None


def _unanswered(members: dict[str, Any]) -> Callable[[str], Any]:
    """Give a module every other name of its library, so that it imports. Only a call is a question."""

    def member(name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        error: type[Exception] = members.get("NVMLError") or members["AmdSmiException"]
        if name.startswith("NVMLError") or name.endswith("Exception"):
            return error

        def ask(*args: Any, **kwargs: Any) -> NoReturn:
            BRANCHES.warn(f"calls `{name}`, and is told that the GPU does not support it")
            raise error(f"the virtual GPU does not support {name}")

        return ask

    return member


def _nothing(*args: Any) -> None:
    return None


def _amdsmi(gpu: Gpu) -> dict[str, Any]:
    class AmdSmiException(Exception):
        pass

    def asic_info(handle: Any) -> Facts:
        names = {"market_name": gpu.name, "target_graphics_version": gpu.target.name}
        ids = {"vendor_id": "0x1002", "device_id": f"{gpu.pci_id:#06x}", "asic_serial": f"{handle.value + 1:#018x}"}
        return Facts(names | ids, {"num_compute_units": gpu.target.compute_units})

    handles = [SimpleNamespace(value=index) for index in range(gpu.count if gpu.is_amd else 0)]
    return {
        "AmdSmiException": AmdSmiException,
        "AmdSmiMemoryType": SimpleNamespace(VRAM=0),
        "amdsmi_init": _nothing,
        "amdsmi_shut_down": _nothing,
        "amdsmi_get_processor_handles": handles.copy,
        "amdsmi_get_gpu_asic_info": asic_info,
        "amdsmi_get_gpu_device_uuid": lambda handle: gpu.uuid(handle.value),
        "amdsmi_get_gpu_memory_total": lambda handle, kind: gpu.memory_bytes,
        "amdsmi_get_gpu_memory_usage": lambda handle, kind: gpu.memory_bytes - gpu.free_memory(),
    }


class _MemoryInfo:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self.total = gpu, gpu.memory_bytes

    @property
    def free(self) -> int:
        return self._gpu.free_memory()

    @property
    def used(self) -> int:
        return self.total - self.free


def _pynvml(gpu: Gpu) -> dict[str, Any]:
    class NVMLError(Exception):
        pass

    def initialize(*flags: int) -> None:
        if gpu.is_amd:
            raise NVMLError("NVML Shared Library Not Found")

    def by_index(index: int) -> Any:
        if gpu.is_amd or not 0 <= index < gpu.count:
            raise NVMLError("Invalid Argument")
        return SimpleNamespace(value=index)

    def cuda_version() -> int:
        major, minor = map(int, gpu.runtime_version.split(".")[:2])
        return 1000 * major + 10 * minor

    by_uuid = {f"GPU-{gpu.uuid(index)}": index for index in range(gpu.count)}
    return {
        "NVMLError": NVMLError,
        "nvmlInit": initialize,
        "nvmlInitWithFlags": initialize,
        "nvmlShutdown": _nothing,
        "nvmlSystemGetCudaDriverVersion": cuda_version,
        "nvmlDeviceGetCount": lambda: 0 if gpu.is_amd else gpu.count,
        "nvmlDeviceGetHandleByIndex": by_index,
        "nvmlDeviceGetHandleByUUID": lambda text: by_index(by_uuid.get(text, -1)),
        "nvmlDeviceGetIndex": lambda handle: handle.value,
        "nvmlDeviceGetName": lambda handle: gpu.name,
        "nvmlDeviceGetUUID": lambda handle: f"GPU-{gpu.uuid(handle.value)}",
        "nvmlDeviceGetCudaComputeCapability": lambda handle: gpu.capability,
        "nvmlDeviceGetMemoryInfo": lambda handle: _MemoryInfo(gpu),
    }
