"""Assembles the parts of ROCm that FlyDSL needs from Triton's, and sets the variables that choose its target."""

import os
import shlex
import sys
import tempfile
from pathlib import Path

from build_farm.model.targets import Target
from build_farm.toolchains.common.packages import folder_of
from build_farm.trace.gpu.products import runtime_version


def emulate(target: Target, scratch: str | None = None) -> None:
    # With no AMD target FlyDSL can still be imported, but would start a program to look for a GPU.
    os.environ["ARCH"] = os.environ["FLYDSL_GPU_ARCH"] = target.name if target.backend == "hip" else "gfx942"
    if not os.path.exists(os.path.join(os.environ.get("ROCM_PATH", os.devnull), "llvm/bin/ld.lld")):
        os.environ["ROCM_PATH"] = str(
            make_rocm(Path(tempfile.mkdtemp(prefix="rocm-", dir=scratch)), runtime_version(target))
        )


def make_rocm(root: Path, version: str) -> Path:
    """Libraries read `version` to choose their code."""
    triton = folder_of("triton")
    for folder in ("llvm/bin", "amdgcn", ".info"):
        (root / folder).mkdir(parents=True)
    (root / ".info/version").write_text(f"{version}\n")
    (root / "amdgcn/bitcode").symlink_to(triton / "backends/amd/lib")
    command = [sys.executable, "-I", "-S", Path(__file__).with_name("linker.py"), triton / "_C/libtriton.so"]
    (linker := root / "llvm/bin/ld.lld").write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    linker.chmod(0o700)
    return root
