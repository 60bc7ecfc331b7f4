"""Which Triton this is."""

import hashlib
from pathlib import Path

import triton

from build_farm.model.encoding import fingerprint
from build_farm.model.variants import Toolchain
from build_farm.toolchains.contract import Installation
from build_farm.toolchains.triton import compat


def toolchain() -> Toolchain:
    root = Path(triton.__file__).parent
    sources = {
        path.relative_to(root).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest() for path in root.rglob("*.py")
    }
    return Toolchain("triton", triton.__version__, fingerprint(sources))


def installation(native: str) -> Installation:
    if not compat.SUPPORTED:
        raise RuntimeError(f"Triton {triton.__version__} is not supported")
    return Installation(toolchain(), native)
