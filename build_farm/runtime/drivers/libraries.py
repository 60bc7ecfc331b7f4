"""Finding this machine's driver library."""

import ctypes
import os
import sys
from collections.abc import Collection, Iterator

from build_farm.model.errors import DriverError, NoDeviceError
from build_farm.model.targets import Backend
from build_farm.runtime.drivers.base import Driver
from build_farm.runtime.drivers.cuda import Cuda
from build_farm.runtime.drivers.hip import Hip

_VENDORS: tuple[tuple[type[Driver], str, tuple[str, ...]], ...] = (
    (Hip, "BUILD_FARM_HIP_LIBRARY", ("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6")),
    (Cuda, "BUILD_FARM_CUDA_LIBRARY", ("libcuda.so.1",)),
)
# By path.
_opened: dict[str, Driver] = {}
_ONLY = ""


def use_only(driver: Driver) -> None:
    """Give this process a driver in place of the machine's."""
    _opened[_ONLY] = driver


def find_driver(wanted: Collection[Backend] = ()) -> Driver:
    """Open the first driver library that reports a GPU. The `wanted` back ends are tried first."""
    if _ONLY in _opened:
        return _opened[_ONLY]
    reasons = []
    for driver, path in _candidates(wanted):
        try:
            if path not in _opened:
                _opened.setdefault(path, driver(ctypes.CDLL(path)))
            return _opened[path]
        except DriverError as error:
            reasons.append(f"{path}: {error}")
        except OSError as error:
            reasons.append(str(error).replace("cannot open shared object file: ", ""))
    raise NoDeviceError(
        f"no GPU was found ({'; '.join(reasons)}). If the driver library is elsewhere, set "
        "BUILD_FARM_HIP_LIBRARY or BUILD_FARM_CUDA_LIBRARY to its path."
    )


def _candidates(wanted: Collection[Backend]) -> Iterator[tuple[type[Driver], str]]:
    vendors = sorted(_VENDORS, key=lambda vendor: vendor[0].backend not in wanted)
    if configured := [(driver, os.environ[variable]) for driver, variable, _ in vendors if os.environ.get(variable)]:
        yield from configured
        return
    # torch's pointers and streams are valid only in the library that torch itself uses.
    if version := getattr(sys.modules.get("torch"), "version", None):
        vendors.sort(key=lambda vendor: not getattr(version, vendor[0].backend, None))
    for driver, _, names in vendors:
        if driver is Cuda:
            yield driver, names[0]  # There is one libcuda, and the dynamic linker reuses it if it is loaded.
        elif loaded := _loaded_path(names[0]):
            yield driver, loaded
        else:
            yield from ((driver, name) for name in names)
            yield driver, os.path.join(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib", names[0])


def _loaded_path(name: str) -> str | None:
    """The path of the library `name`, if this process has already loaded it."""
    try:
        with open("/proc/self/maps", errors="surrogateescape") as maps:
            return next((line[line.index("/") :].rstrip() for line in maps if f"/{name}" in line), None)
    except OSError:
        return None
