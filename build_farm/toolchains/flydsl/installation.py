"""Which FlyDSL is installed."""

from collections.abc import Mapping
from pathlib import Path

from build_farm.toolchains.base import Installation
from build_farm.toolchains.common.packages import files_digest, folder_of, toolchain_of
from build_farm.toolchains.triton.installation import native_files


def describe(env: Mapping[str, str]) -> Installation:
    files = sorted(folder_of("flydsl").glob("_mlir/_mlir_libs/*.so*"))
    # FlyDSL links with Triton's linker and bitcode, unless the manifest's `env` names a ROCm.
    if rocm := env.get("ROCM_PATH"):
        files += sorted(path for part in ("llvm/bin/ld.lld", "amdgcn/bitcode/*.bc") for path in Path(rocm).glob(part))
    return Installation(toolchain_of("flydsl"), files_digest(files + native_files(env)))
