"""Which Triton is installed."""

import os
from collections.abc import Mapping
from pathlib import Path

from build_farm.model.encoding import fingerprint
from build_farm.toolchains.base import Installation
from build_farm.toolchains.common.packages import file_hash, folder_of, library_hash, toolchain_of

_NATIVE_FILES = ("_C/libtriton*.so", "backends/*/bin/ptxas*", "backends/*/lib/*.bc", "backends/*/lib/libtriton*.so")


def describe(env: Mapping[str, str]) -> Installation:
    hashes = [(library_hash if path.suffix == ".so" else file_hash)(path) for path in native_files(env)]
    return Installation(toolchain_of("triton"), fingerprint(hashes))


def native_files(env: Mapping[str, str]) -> list[Path]:
    files = sorted(path for pattern in _NATIVE_FILES for path in folder_of("triton").glob(pattern))
    # A manifest's `env` may swap in another ptxas or libdevice.
    swapped = (path for name, path in sorted(env.items()) if name.startswith("TRITON_") and name.endswith("_PATH"))
    return files + [Path(path) for path in swapped if os.path.isfile(path)]
