"""Finding this machine's driver library."""

import contextlib
import ctypes
import importlib.machinery
import os
import sys
from collections.abc import Collection, Iterable, Iterator

from build_farm.model.errors import DriverError, NoDeviceError
from build_farm.model.targets import Backend
from build_farm.runtime.drivers.base import Driver
from build_farm.runtime.drivers.cuda import Cuda
from build_farm.runtime.drivers.hip import Hip

_HIP = "libamdhip64.so"
_VARIABLES: dict[type[Driver], str] = {Hip: "BUILD_FARM_HIP_LIBRARY", Cuda: "BUILD_FARM_CUDA_LIBRARY"}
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
    for driver, paths in _candidates(wanted):
        for path in paths:
            try:
                if path not in _opened:
                    _opened.setdefault(path, driver(ctypes.CDLL(path)))
                return _opened[path]
            except OSError as error:
                reasons.append(str(error).replace("cannot open shared object file: ", ""))
            except DriverError as error:
                reasons.append(f"{path}: {error}")
                break  # It is loaded now, and two copies of a driver do not work in one process.
    raise NoDeviceError(
        f"no GPU was found ({'; '.join(reasons)}). If the driver library is elsewhere, set "
        "BUILD_FARM_HIP_LIBRARY or BUILD_FARM_CUDA_LIBRARY to its path."
    )


def _candidates(wanted: Collection[Backend]) -> list[tuple[type[Driver], Iterable[str]]]:
    vendors = sorted(_VARIABLES, key=lambda driver: driver.backend not in wanted)
    if configured := [driver for driver in vendors if os.environ.get(_VARIABLES[driver])]:
        return [(driver, [os.environ[_VARIABLES[driver]]]) for driver in configured]
    # torch's pointers and streams are valid only in the library that torch itself uses.
    if version := getattr(sys.modules.get("torch"), "version", None):
        vendors.sort(key=lambda driver: not getattr(version, driver.backend, None))
    # There is one libcuda, and the dynamic linker reuses it if it is loaded.
    return [(driver, ["libcuda.so.1"] if driver is Cuda else _hip_paths()) for driver in vendors]


def _hip_paths() -> Iterator[str]:
    """Where Triton looks for libamdhip64, in its order. A copy that is already loaded is the only choice."""
    if only := _loaded_path(_HIP) or os.environ.get("TRITON_LIBHIP_PATH"):
        yield only
        return
    with contextlib.suppress(ImportError, FileNotFoundError):  # ROCm's wheels.
        yield from map(str, importlib.import_module("rocm_sdk").find_libraries("amdhip64"))
    yield from package_files("triton", f"backends/amd/lib/{_HIP}")
    yield from package_files("torch", f"lib/{_HIP}")
    yield from (_HIP, f"{_HIP}.7", f"{_HIP}.6")
    for root in filter(None, (os.environ.get("HIP_PATH"), os.environ.get("ROCM_PATH"), "/opt/rocm")):
        yield os.path.join(root, "lib", _HIP)


def package_files(package: str, *names: str) -> list[str]:
    """Those of these files that an installed package has. It is not imported."""
    spec = importlib.machinery.PathFinder.find_spec(package)
    paths = (
        os.path.join(folder, name) for folder in (spec and spec.submodule_search_locations) or () for name in names
    )
    return list(filter(os.path.exists, paths))


def _loaded_path(name: str) -> str | None:
    """The path of the library `name`, if this process has already loaded it."""
    try:
        with open("/proc/self/maps", errors="surrogateescape") as maps:
            return next((line[line.index("/") :].rstrip() for line in maps if f"/{name}" in line), None)
    except OSError:
        return None
