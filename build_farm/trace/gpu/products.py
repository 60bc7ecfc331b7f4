"""What the virtual GPU says about itself. docs/reference/targets.md says how far each figure is confirmed."""

import re
import threading
import uuid
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from build_farm.model.targets import KIB, TARGETS, Target, version_of
from build_farm.model.targets.modes import overlaid
from build_farm.runtime.drivers.libraries import package_files
from build_farm.trace.branches import BRANCHES

_RUNTIME_VERSIONS = {"hip": "7.0.0", "cuda": "12.8"}


class _Product(NamedTuple):
    """0 is unknown."""

    memory_gib: int = 192
    l2_mib: int = 0
    clock_mhz: int = 0
    memory_clock_mhz: int = 0
    bus_bits: int = 0
    threads_per_unit: int = 2048
    pci_id: int = 0
    is_integrated: bool = False


_PRODUCTS = {
    "gfx90a": _Product(64, 8, 1700, 1600, 4096, pci_id=0x740F),
    "gfx942": _Product(192, 4, 2100, 1300, 8192, pci_id=0x74A1),
    "gfx950": _Product(288, 4, 2400, 2000, 8192, pci_id=0x75A3),
    "gfx1100": _Product(24, 6, 2500, 1250, 384, pci_id=0x744C),
    "gfx1101": _Product(16, 4, 2430, 1219, 256, pci_id=0x747E),
    "gfx1151": _Product(96, 2, 2900, 1000, 256, pci_id=0x1586, is_integrated=True),
    "gfx1200": _Product(16, 4, 3130, 1258, 128, pci_id=0x7590),
    "gfx1201": _Product(16, 8, 2970, 1258, 256, pci_id=0x7550),
    "sm_80": _Product(80, 40, 1410, 1593, 5120),
    "sm_86": _Product(24, 6, 1710, 6251, 384, 1536),
    "sm_89": _Product(48, 96, 2520, 9001, 384, 1536),
    "sm_90": _Product(80, 50, 1980, 2619, 5120),
    "sm_100": _Product(180, 126, 1965, 3996, 7680),
    "sm_103": _Product(288, 126, 2032, 3996, 7680),
    "sm_120": _Product(96, 128, 2430, 12481, 512, 1536),
    "sm_121": _Product(128, 24, 2418, 8533, 256, 1536, is_integrated=True),
}


class Facts(dict[str, Any]):
    """Properties by name. A guess would give wrong kernels, so reading one that is not known is refused."""

    def __init__(self, known: dict[str, Any], unless_zero: dict[str, int] | None = None) -> None:
        super().__init__(known | {name: value for name, value in (unless_zero or {}).items() if value})

    def __missing__(self, name: str) -> NoReturn:
        counts_units = name.replace("_", "") == "multiprocessorcount"
        remedy = "give `compute_units` under `define_targets`" if counts_units else "record on a real GPU"
        BRANCHES.refuse(f"reads the device's `{name}`, which the virtual GPU does not know", remedy)


class _Current(threading.local):
    index = 0


class Gpu:
    """The GPUs of a virtual machine, which are all alike."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.is_amd = target.backend == "hip"
        self.name = target.device_name or target.name
        self.count = target.device_count or 1
        self.capability = version_of(target.name)
        self.runtime_version = target.runtime_version or _version_of_torch(target) or runtime_version(target)
        self.current = _Current()
        self.is_initialized = False
        self._product = product = _PRODUCTS.get(target.name, _Product())
        self.memory_bytes = (target.memory_gib or product.memory_gib) * KIB**3
        # Libraries look a product's name up by this id, so a renamed product has none.
        self.pci_id = product.pci_id if product.pci_id and self.name == TARGETS[target.name].device_name else 0
        modes = overlaid(("sramecc+", "xnack-"), target.modes) if target.name.startswith("gfx9") else ()
        self.architecture = ":".join([target.name, *modes])

    def uuid(self, index: int) -> str:
        return str(uuid.UUID(int=index + 1))

    def torch_properties(self, index: int) -> Facts:
        target, product = self.target, self._product
        known = {
            "name": self.name,
            "major": self.capability[0],
            "minor": self.capability[1],
            "gcnArchName": self.architecture if self.is_amd else self.name,
            "total_memory": self.memory_bytes,
            "warp_size": target.wave_size,
            "shared_memory_per_block": target.lds_bytes if self.is_amd else 48 * KIB,
            "shared_memory_per_block_optin": target.lds_bytes,
            # NVIDIA's driver keeps 1 KiB for each block.
            "shared_memory_per_multiprocessor": target.lds_bytes + (0 if self.is_amd else KIB),
            "max_threads_per_block": target.max_threads,
            "max_threads_per_multi_processor": product.threads_per_unit,
            "regs_per_multiprocessor": 65536,
            "is_integrated": int(product.is_integrated),
            "is_multi_gpu_board": 0,
            "uuid": self.uuid(index),
            "pci_bus_id": index + 1,
            "pci_device_id": 0,
            "pci_domain_id": 0,
        }
        measured = {
            "multi_processor_count": target.compute_units,
            "L2_cache_size": product.l2_mib * KIB**2,
            "clock_rate": product.clock_mhz * 1000,
            "memory_clock_rate": product.memory_clock_mhz * 1000,
            "memory_bus_width": product.bus_bits,
        }
        return Facts(known, measured)

    def driver_properties(self) -> Facts:
        """The properties under Triton's names."""
        target, product = self.target, self._product
        known = {
            "arch": target.name,
            "max_shared_mem": target.lds_bytes,
            "warpSize": target.wave_size,
            "max_num_regs": 131072 if self.is_amd else 65536,
            "max_threads_per_sm": product.threads_per_unit,
            "cooperativeLaunch": 1,
        }
        measured = {
            "multiprocessor_count": target.compute_units,
            "sm_clock_rate": product.clock_mhz * 1000,
            "mem_clock_rate": product.memory_clock_mhz * 1000,
            "mem_bus_width": product.bus_bits,
        }
        return Facts(known, measured)

    def free_memory(self) -> int:
        BRANCHES.warn("asks how much GPU memory is in use, and is told none")
        return self.memory_bytes


def _version_of_torch(target: Target) -> str:
    """What the installed torch was built for, if that is the target's vendor. torchvision refuses any other."""
    text = "".join(Path(file).read_text() for file in package_files("torch", "version.py"))
    match = re.search(rf"(?m)^{target.backend}\b[^=]*= *['\"]([\d.]+)", text)
    return match[1] if match else ""


def runtime_version(target: Target) -> str:
    """The version of ROCm or CUDA."""
    return target.runtime_version or _RUNTIME_VERSIONS[target.backend]
