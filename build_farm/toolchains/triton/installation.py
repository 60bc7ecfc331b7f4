"""Which Triton is installed."""

import os
from collections.abc import Mapping
from pathlib import Path

from build_farm.toolchains.base import Installation
from build_farm.toolchains.common.packages import files_digest, folder_of, toolchain_of

_NATIVE_FILES = ("_C/libtriton*.so", "backends/*/bin/ptxas*", "backends/*/lib/*.bc", "backends/*/lib/libtriton*.so")


def describe(env: Mapping[str, str]) -> Installation:
    return Installation(toolchain_of("triton"), files_digest(native_files(env)))


def native_files(env: Mapping[str, str]) -> list[Path]:
    files = sorted(path for pattern in _NATIVE_FILES for path in folder_of("triton").glob(pattern))
    # A manifest's `env` may swap in another ptxas or libdevice.
    swapped = (path for name, path in sorted(env.items()) if name.startswith("TRITON_") and name.endswith("_PATH"))
    return files + [Path(path) for path in swapped if os.path.isfile(path)]
