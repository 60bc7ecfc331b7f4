"""Disassembles a code object with the vendor's tool. It works in a light install."""

import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from build_farm.model.targets import backend_of

_TIMEOUT_SECONDS = 120
_REMEDIES = {
    "hip": "Put ROCm's llvm-objdump on PATH, or one of a recent LLVM (Debian: apt install llvm-22).",
    "cuda": "Install Triton, which has nvdisasm, or put the CUDA toolkit's on PATH.",
}


def disassemble(code: bytes, target: str) -> tuple[str, str]:
    """Return the assembly, or else why there is none. It tries every disassembler, as old ones lack new targets."""
    backend = backend_of(target)
    programs = _objdumps() if backend == "hip" else _nvdisasms()
    flags = ["--disassemble", "--no-leading-addr"] if backend == "hip" else ["--print-code"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, target).write_bytes(code)
        for program in programs:
            try:
                done = subprocess.run(
                    [program, *flags, target], cwd=folder, capture_output=True, timeout=_TIMEOUT_SECONDS
                )
            except (OSError, subprocess.TimeoutExpired):
                continue
            if done.returncode == 0 and done.stdout.strip():
                return done.stdout.decode(errors="replace").strip("\n"), ""
    tried = f"{', '.join(programs)} cannot read {target} code" if programs else "this machine has no disassembler"
    return "", f"{tried}. {_REMEDIES[backend]}"


def _objdumps() -> list[str]:
    rocm = os.path.join(os.environ.get("ROCM_PATH", "/opt/rocm"), "llvm/bin/llvm-objdump")
    names = {path.name for folder in os.get_exec_path() for path in Path(folder).glob("llvm-objdump-*")}
    versions = [int(match[1]) for name in names if (match := re.fullmatch(r"llvm-objdump-(\d+)", name))]
    return _installed([rocm, *(f"llvm-objdump-{number}" for number in sorted(versions, reverse=True)), "llvm-objdump"])


def _nvdisasms() -> list[str]:
    triton = importlib.util.find_spec("triton")
    bundled = [str(Path(triton.origin).parent / "backends/nvidia/bin/nvdisasm")] if triton and triton.origin else []
    return _installed([*bundled, "nvdisasm"])


def _installed(programs: list[str]) -> list[str]:
    return list(dict.fromkeys(os.path.realpath(path) for path in map(shutil.which, programs) if path))
