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
_opened: dict[str, Driver] = {}


def find_driver(wanted: Collection[Backend] = ()) -> Driver:
    """The first library that sees a GPU. On a machine with both vendors' GPUs, a `wanted` one."""
    reasons = []
    for kind, path in _candidates(wanted):
        try:
            if path not in _opened:
                _opened.setdefault(path, kind(ctypes.CDLL(path)))
            return _opened[path]
        except DriverError as error:
            reasons.append(f"{path}: {error}")
        except OSError as error:
            reasons.append(str(error).replace("cannot open shared object file: ", ""))
    raise NoDeviceError(
        f"no GPU was found ({'; '.join(reasons)}). If the driver library lies elsewhere, name it in "
        "BUILD_FARM_HIP_LIBRARY or BUILD_FARM_CUDA_LIBRARY."
    )


def _candidates(wanted: Collection[Backend]) -> Iterator[tuple[type[Driver], str]]:
    vendors = sorted(_VENDORS, key=lambda vendor: vendor[0].backend not in wanted)
    if named := [(kind, os.environ[variable]) for kind, variable, _ in vendors if os.environ.get(variable)]:
        yield from named
        return
    # torch's pointers and streams mean something only to the library that torch itself uses.
    if version := getattr(sys.modules.get("torch"), "version", None):
        vendors.sort(key=lambda vendor: not getattr(version, vendor[0].backend, None))
    for kind, _, names in vendors:
        if kind is Cuda:
            yield kind, names[0]  # There is one libcuda, and the dynamic linker reuses it if it is loaded.
        elif loaded := _loaded(names[0]):
            yield kind, loaded
        else:
            yield from ((kind, name) for name in names)
            yield kind, os.path.join(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib", names[0])


def _loaded(name: str) -> str | None:
    try:
        with open("/proc/self/maps", errors="surrogateescape") as maps:
            return next((line[line.index("/") :].rstrip() for line in maps if f"/{name}" in line), None)
    except OSError:
        return None
