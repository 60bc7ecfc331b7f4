"""Finds NVRTC in the `nvidia-cuda-nvrtc` wheel, and identifies it."""

import importlib.metadata
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

from build_farm.model.encoding import fingerprint
from build_farm.model.errors import NoCompilerError
from build_farm.model.variants import Toolchain
from build_farm.toolchains.base import Installation
from build_farm.toolchains.common.packages import files_digest

_DISTRIBUTION, _FOLDER = "nvidia-cuda-nvrtc", "nvidia/cu13"


class Tools(Struct, frozen=True):
    # The folder of CUDA's headers, which other wheels fill.
    headers: str
    builtins: str
    library: str


def locate(env: Mapping[str, str]) -> list[str]:
    """Return the fields of `Tools`."""
    for distribution in importlib.metadata.distributions(name=_DISTRIBUTION):
        root = Path(str(distribution.locate_file(_FOLDER))).absolute()
        for builtins in sorted(root.glob("lib/libnvrtc-builtins.so.*")):
            return [str(root / "include"), str(builtins), str(root / "lib/libnvrtc.so.13")]
    raise NoCompilerError(
        "no CUDA compiler found: NVRTC 13 is not installed.",
        "Install build-farm with its `nvrtc` extra: pip install '.[nvrtc]'",
    )


def describe(env: Mapping[str, str]) -> Installation:
    tools = Tools(*locate(env))
    files = (tools.builtins, tools.library)
    toolchain = Toolchain("nvrtc", importlib.metadata.version(_DISTRIBUTION), fingerprint())
    return Installation(toolchain, files_digest(map(Path, files)), msgspec.json.encode(tools).decode(), files)
