"""Finds a clang for HIP, with its headers and device libraries, and identifies them."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from build_farm.model.encoding import fingerprint
from build_farm.model.errors import NoCompilerError
from build_farm.model.variants import Toolchain
from build_farm.toolchains.base import Installation
from build_farm.toolchains.common.packages import file_hash, folder_of

# We pass the headers and device libraries ourselves, so that the driver finds nothing that is not in the key.
DEVICE_ONLY = ("--no-default-config", "-x", "hip", "--offload-device-only", "-nogpulib", "-nogpuinc")
_INSTALL = (
    "Install ROCm, or clang and lld 20 or later (Debian: apt install clang-22 lld-22), and set ROCM_PATH or PATH."
)
_TIMEOUT_SECONDS = 120


class Tools(Struct, frozen=True):
    clang: str
    hip_headers: str
    bitcode: tuple[str, ...]
    # Where the compiler looks for headers.
    folders: tuple[str, ...] = ()


def locate(env: Mapping[str, str]) -> list[str]:
    """Return the compiler, the folder of HIP's headers, and the device libraries."""
    rocm = Path(env.get("ROCM_PATH") or os.environ.get("ROCM_PATH") or "/opt/rocm").absolute()
    in_rocm = (
        shutil.which(rocm / folder / name) for folder in ("llvm/bin", "lib/llvm/bin") for name in ("clang++", "clang")
    )
    clang = next(filter(None, in_rocm), None)
    headers, bitcode = rocm / "include", rocm / "amdgcn/bitcode"
    if not (clang and (headers / "hip/hip_runtime.h").is_file() and (bitcode / "ocml.bc").is_file()):
        headers, bitcode = (folder_of("triton") / "backends/amd" / name for name in ("include", "lib"))
    libraries = [bitcode / name for name in ("hip.bc", "ocml.bc", "ockl.bc") if (bitcode / name).is_file()]
    return [
        str(path) for path in (clang or _clang_on(env.get("PATH") or os.environ.get("PATH", "")), headers, *libraries)
    ]


def _clang_on(search_path: str) -> str:
    """Take the newest clang in the first folder that has any."""
    for folder in filter(None, search_path.split(os.pathsep)):
        names = (re.fullmatch(r"clang(\+\+)?(?:-(\d+))?", path.name) for path in Path(folder).glob("clang*"))
        for _, _, name in sorted((-int(match[2] or 0), len(match[0]), match[0]) for match in names if match):
            if path := shutil.which(name, path=folder):
                return os.path.abspath(path)
    raise NoCompilerError("no HIP compiler found: there is no ROCm, and no clang on PATH.", _INSTALL)


def describe(env: Mapping[str, str]) -> Installation:
    clang, headers, *bitcode = locate(env)
    report = _ask([clang, *DEVICE_ONLY, "--offload-arch=gfx90a", "-isystem", headers, "-E", "-v", os.devnull])
    version = re.search(r"^.*clang version (\S+)(?:.*\b(roc-[\d.]+))?.*", report, re.M)
    binary = re.search(r'^ "([^"]+)" -cc1 ', report, re.M)
    folders = re.search(r"<\.\.\.> search starts here:\n(.*?)\nEnd of search list", report, re.S)
    if not (version and binary and folders):
        raise NoCompilerError(f"{clang} cannot compile HIP: {report.strip().rpartition(os.linesep)[2]}", _INSTALL)
    linker = _ask([clang, "-print-prog-name=lld"]).strip()
    if not os.path.isabs(linker):
        raise NoCompilerError(f"{clang} cannot link AMD code: lld was not found beside it.", _INSTALL)
    # Most of a distribution's clang is in shared libraries, which the dynamic loader lists.
    loaded = _ask([binary[1]], LD_TRACE_LOADED_OBJECTS="1")
    programs = [binary[1], linker, *re.findall(r"lib(?:LLVM|clang)\S* => (/.+) \(0x", loaded)]
    data = [*bitcode, f"{headers}/hip/hip_version.h"]
    tools = Tools(clang, headers, tuple(bitcode), tuple(os.path.realpath(line[1:]) for line in folders[1].split("\n")))
    # clang takes the newest libstdc++, so its search path changes when one of these folders does.
    versioned = {os.path.dirname(folder) for folder in tools.folders if "/c++/" in folder}
    return Installation(
        Toolchain("clang", "+".join(filter(None, version.groups())), fingerprint(version[0], *map(file_hash, data))),
        # `clang` may be a script that adds flags.
        fingerprint(sorted(set(map(file_hash, {os.path.realpath(path) for path in (clang, *programs)})))),
        msgspec.json.encode(tools).decode(),
        (clang, *programs, *data, *sorted(versioned)),
    )


def environment() -> dict[str, str]:
    """What clang sees. Variables such as CPATH would change what it reads, and the date is that of __DATE__."""
    kept = {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "TMPDIR") if name in os.environ}
    return kept | {"PATH": os.defpath, "SOURCE_DATE_EPOCH": "0"}


def _ask(command: Sequence[str], **variables: str) -> str:
    try:
        done = subprocess.run(
            command,
            env=environment() | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoCompilerError(f"{command[0]} cannot be run: {error}", _INSTALL) from None
    return os.fsdecode(done.stdout + done.stderr)
