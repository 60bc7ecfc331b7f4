"""Which Triton this is."""

from pathlib import Path

import triton

from build_farm.model.variants import Toolchain
from build_farm.toolchains.base import Installation
from build_farm.toolchains.registry import sources_digest
from build_farm.toolchains.triton import compat


def toolchain() -> Toolchain:
    return Toolchain("triton", triton.__version__, sources_digest(Path(triton.__file__).parent))


def installation(native: str) -> Installation:
    if not compat.SUPPORTED:
        raise RuntimeError(f"Triton {triton.__version__} is not supported")
    return Installation(toolchain(), native)
