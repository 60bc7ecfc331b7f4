"""A code object's assembly, from the vendor's own disassembler. It needs nothing that a light install lacks."""

import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from build_farm.model.targets import backend_of

_SECONDS = 120
_REMEDIES = {
    "hip": "Put ROCm's llvm-objdump on PATH, or one of a recent LLVM (Debian: apt install llvm-22).",
    "cuda": "Install Triton, which has nvdisasm, or put the CUDA toolkit's on PATH.",
}


class NoAssemblyError(Exception):
    pass


def disassemble(code: bytes, target: str) -> str:
    """Tries each disassembler that this machine has, since an old one does not know a new target."""
    backend = backend_of(target)
    programs = _objdumps() if backend == "hip" else _nvdisasms()
    flags = ["--disassemble", "--no-leading-addr"] if backend == "hip" else ["--print-code"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, target).write_bytes(code)
        for program in programs:
            try:
                done = subprocess.run([program, *flags, target], cwd=folder, capture_output=True, timeout=_SECONDS)
            except (OSError, subprocess.TimeoutExpired):
                continue
            if done.returncode == 0 and done.stdout.strip():
                return done.stdout.decode(errors="replace").strip("\n")
    tried = f"{', '.join(programs)} cannot read {target} code" if programs else "this machine has no disassembler"
    raise NoAssemblyError(f"{tried}. {_REMEDIES[backend]}")


def _objdumps() -> list[str]:
    rocm = os.path.join(os.environ.get("ROCM_PATH", "/opt/rocm"), "llvm/bin/llvm-objdump")
    names = {path.name for folder in os.get_exec_path() for path in Path(folder).glob("llvm-objdump-*")}
    versions = [int(found[1]) for name in names if (found := re.fullmatch(r"llvm-objdump-(\d+)", name))]
    return _present([rocm, *(f"llvm-objdump-{number}" for number in sorted(versions, reverse=True)), "llvm-objdump"])


def _nvdisasms() -> list[str]:
    triton = importlib.util.find_spec("triton")
    bundled = [str(Path(triton.origin).parent / "backends/nvidia/bin/nvdisasm")] if triton and triton.origin else []
    return _present([*bundled, "nvdisasm"])


def _present(programs: list[str]) -> list[str]:
    return list(dict.fromkeys(os.path.realpath(found) for found in map(shutil.which, programs) if found))
