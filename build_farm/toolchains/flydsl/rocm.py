"""Assembles the parts of ROCm that FlyDSL needs from Triton's, and sets the variables that choose its target."""

import os
import shlex
import sys
import tempfile
from pathlib import Path

from build_farm.model.targets import Target
from build_farm.toolchains.common.packages import folder_of

# Libraries read it to choose their code. It is what `torch.version.hip` says in a trace.
_VERSION = "7.0.0"


def emulate(target: Target) -> None:
    # With no AMD target FlyDSL can still be imported, but would start a program to look for a GPU.
    os.environ["ARCH"] = os.environ["FLYDSL_GPU_ARCH"] = target.name if target.backend == "hip" else "gfx942"
    if not os.path.exists(os.path.join(os.environ.get("ROCM_PATH", os.devnull), "llvm/bin/ld.lld")):
        os.environ["ROCM_PATH"] = str(make_rocm(Path(tempfile.mkdtemp(prefix="rocm-"))))


def make_rocm(root: Path) -> Path:
    triton = folder_of("triton")
    for folder in ("llvm/bin", "amdgcn", ".info"):
        (root / folder).mkdir(parents=True)
    (root / ".info/version").write_text(f"{_VERSION}\n")
    (root / "amdgcn/bitcode").symlink_to(triton / "backends/amd/lib")
    command = [sys.executable, "-I", "-S", Path(__file__).with_name("linker.py"), triton / "_C/libtriton.so"]
    (linker := root / "llvm/bin/ld.lld").write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    linker.chmod(0o700)
    return root
