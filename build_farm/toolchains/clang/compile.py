"""Compiles HIP with clang. Parsing HIP's headers is most of a small compile, so that is done once for each build."""

import io
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec
from elftools.elf.elffile import ELFFile
from msgspec.structs import replace

from build_farm.elf import InvalidObjectError
from build_farm.model.errors import listing
from build_farm.model.targets import Target, version_of
from build_farm.model.variants import Failed
from build_farm.toolchains.clang.installation import DEVICE_ONLY, Tools, environment
from build_farm.toolchains.common.make_rules import prerequisites
from build_farm.toolchains.cpp.compiler import CppCompiler, Output, failure_in
from build_farm.toolchains.cpp.includes import Place
from build_farm.toolchains.cpp.sandbox import Sandbox, shared_folder
from build_farm.toolchains.cpp.unit import PROBE, Source

# ROCm 6 loads no later version.
_CODE_OBJECT_VERSION = 5
_FLAGS = ("-O3", "-std=c++17", f"-mcode-object-version={_CODE_OBJECT_VERSION}")
_FIXED_FLAGS = ("--no-gpu-bundle-output", "-fuse-cuid=none", "-ffile-compilation-dir=.", "-fno-crash-diagnostics")
# A section of this name is not loaded. The variable's name holds the kernel's type, and its value the address.
_SECTION = ".AMDGPU.comment.build_farm"
_KERNEL = f"""
template <class Signature, auto kernel>
__attribute__((section("{_SECTION}"), used)) static __device__ auto __build_farm_kernel = kernel;
"""
_INSTANCE = (
    "[[maybe_unused]] static __device__ auto __build_farm_use() "
    "{{ return &__build_farm_kernel<decltype(__build_farm::signature(&{0})), &{0}>; }}\n"
)


class ClangCompiler(CppCompiler):
    toolchain = "clang"
    implicit = ("__clang_hip_runtime_wrapper.h", "hip/hip_runtime.h")

    @cached_property
    def _tools(self) -> Tools:
        return msgspec.json.decode(self.tools, type=Tools)

    def header_folders(self) -> list[Place]:
        return [Place("", folder) for folder in self._tools.folders]

    def run(self, sandbox: Sandbox, source: Source, text: str, function: str) -> Output | Failed:
        tools = self._tools
        command = [tools.clang, *DEVICE_ONLY, f"--offload-arch={self.target.name}", *_FLAGS, *source.flags]
        command += [*_FIXED_FLAGS, "-isystem", tools.hip_headers, f"-ffile-prefix-map={tools.hip_headers}=include"]
        prepared = shared_folder(command, partial(self._prepare, command))
        if isinstance(prepared, Failed):
            return prepared
        with tempfile.TemporaryDirectory() as temporary:
            output, dependencies = Path(temporary, "kernel.hsaco"), Path(temporary, "kernel.d")
            front_end = ["-include-pch", f"{prepared}/prelude.pch", "-sys-header-deps"]
            front_end += ["-dependency-file", str(dependencies), "-MT", "kernel"]
            for library in (*tools.bitcode, f"{prepared}/controls.bc"):
                front_end += ["-mlink-builtin-bitcode", library]
            command += [f"-ffile-prefix-map={prepared}=.", *(f"-I{folder}" for folder in source.include)]
            command += [*_for_front_end(front_end), "-Xoffload-linker", "--threads=1", "-", "-o", str(output)]
            if failure := _run(command, text + _INSTANCE.format(function), sandbox.folder):
                return failure
            if not (output.exists() and dependencies.exists()):
                raise InvalidObjectError("it wrote no file")
            code, headers = output.read_bytes(), prerequisites(os.fsdecode(dependencies.read_bytes()))
        ours = (str(prepared), *tools.bitcode)
        if unlisted := sandbox.unlisted([header for header in headers if not header.startswith(ours)]):
            message = f"the compiler read {listing(unlisted, 3)}, which no #include names directly"
            return Failed("compile", message, message, "also include it inside `#if 0`", cacheable=False)
        return Output(code, *_probed(code))

    def _prepare(self, command: Sequence[str], folder: Path) -> Failed | None:
        """Write the precompiled header, and the constants that the device libraries read."""
        (folder / "prelude.h").write_text("".join(f"#include <{name}>\n" for name in self.implicit) + PROBE + _KERNEL)
        precompile = ["-S", "-fpch-instantiate-templates", *_for_front_end(["-emit-pch"])]
        assemble = [self._tools.clang, "--no-default-config", "--target=amdgcn-amd-amdhsa", "-nogpulib", "-c"]
        assemble += ["-emit-llvm", *_for_front_end(["-disable-llvm-passes"]), "-x", "ir", "-", "-o", "controls.bc"]
        failure = _run([*command, *precompile, f"{folder}/prelude.h", "-o", "prelude.pch"], "", folder)
        failure = failure or _run(assemble, controls_module(self.target), folder)
        if failure is None or failure.kind != "compile":
            return failure
        # The user's source has no part in this, so another machine may succeed.
        remedy = f"check `flags`, that this clang knows {self.target.name}, and that libstdc++'s headers are installed"
        return replace(failure, remedy=remedy, cacheable=False)


COMPILER = ClangCompiler


def _for_front_end(flags: Sequence[str]) -> list[str]:
    return [item for flag in flags for item in ("-Xclang", flag)]


def controls_module(target: Target) -> str:
    """The module of LLVM IR that stands for ROCm's `oclc_*.bc`, with hipcc's defaults."""
    major, minor = version_of(target.name)
    stepping = int(target.name.removesuffix("-strict")[-1], 16)
    values = {
        "ABI_version": f"i32 {_CODE_OBJECT_VERSION * 100}",
        "ISA_version": f"i32 {major * 1000 + minor * 100 + stepping}",
        "wavefrontsize64": f"i8 {int(target.wave_size == 64)}",
        "wavefrontsize_log2": f"i32 {target.wave_size.bit_length() - 1}",
        "correctly_rounded_sqrt32": "i8 1",
        **dict.fromkeys(("daz_opt", "finite_only_opt", "unsafe_math_opt"), "i8 0"),
    }
    lines = (f"@__oclc_{name} = linkonce_odr hidden addrspace(4) constant {value}" for name, value in values.items())
    return "\n".join(['target triple = "amdgcn-amd-amdhsa"', *lines, ""])


def _run(command: Sequence[str], text: str, folder: Path) -> Failed | None:
    done = subprocess.run(command, input=os.fsencode(text), cwd=folder, env=environment(), capture_output=True)
    log = done.stderr.decode(errors="replace")
    failure = failure_in(log, command)
    if done.returncode in (-signal.SIGKILL, 128 + signal.SIGKILL) or "unable to execute command: Killed" in log:
        cause = "the compiler was killed by SIGKILL, as happens when the machine runs out of memory"
        return Failed("memory", cause, cause, "run fewer jobs at once, with -j", cacheable=False)
    if failure and "failed due to signal" not in log and done.returncode >= 0:
        return failure
    if not done.returncode:
        return None
    cause = failure.cause if failure else f"the compiler ended with status {done.returncode}"
    # These signals come from outside, so they say nothing about the source.
    is_compiler_fault = failure is not None and not re.search(r"command: (Terminated|Interrupt|Hangup)", log)
    return Failed(
        "crash", failure.message if failure else f"{cause}\n{log[-400:]}".strip(), cause, cacheable=is_compiler_fault
    )


def _probed(code: bytes) -> tuple[str, str]:
    """Return the symbol of the function that `__build_farm_kernel` points to, and that variable's own."""
    try:
        elf: Any = ELFFile(io.BytesIO(code))
        symbols = [symbol for table in elf.iter_sections("SHT_SYMTAB") for symbol in table.iter_symbols()]
        address = int.from_bytes(elf.get_section_by_name(_SECTION).data()[:8], "little")
    except Exception as error:  # pyelftools raises many exception types for invalid bytes.
        raise InvalidObjectError(f"it is not a code object: {error}") from error
    functions = (it.name for it in symbols if it["st_info"]["type"] == "STT_FUNC" and it["st_value"] == address)
    return next(functions, ""), next((it.name for it in symbols if "__build_farm_kernel" in it.name), "")
