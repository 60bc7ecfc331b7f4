"""Which Triton this is."""

import hashlib
import os
from pathlib import Path

import triton

from build_farm.model.encoding import fingerprint
from build_farm.model.variants import Toolchain
from build_farm.toolchains.contract import Installation
from build_farm.toolchains.triton import compat

_NATIVE = ("_C/libtriton*.so", "backends/*/bin/ptxas*", "backends/*/lib/*.bc", "backends/*/lib/libtriton*.so")


def toolchain() -> Toolchain:
    root = Path(triton.__file__).parent
    sources = {
        path.relative_to(root).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest() for path in root.rglob("*.py")
    }
    return Toolchain("triton", triton.__version__, fingerprint(sources))


def installation() -> Installation:
    if not compat.SUPPORTED:
        raise RuntimeError(f"Triton {triton.__version__} is not supported")
    root = Path(triton.__file__).parent
    files = sorted(str(path) for pattern in _NATIVE for path in root.glob(pattern))
    # A manifest's `env` may swap in another ptxas or libdevice.
    files += [
        value
        for name, value in sorted(os.environ.items())
        if name.startswith("TRITON_") and name.endswith("_PATH") and os.path.isfile(value)
    ]
    return Installation(toolchain(), tuple(map(os.path.abspath, files)))
