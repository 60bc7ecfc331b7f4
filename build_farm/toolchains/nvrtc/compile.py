"""Compiles CUDA with NVRTC, inside the worker."""

import contextlib
import ctypes
import os
import re
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_size_t, c_void_p
from functools import cached_property
from typing import Any, ClassVar

import msgspec

from build_farm.model.targets import version_of
from build_farm.model.variants import Failed
from build_farm.toolchains.cpp.compiler import CppCompiler, Output, failure_in
from build_farm.toolchains.cpp.includes import Place
from build_farm.toolchains.cpp.sandbox import Sandbox
from build_farm.toolchains.cpp.unit import FUNCTION_FILE, PROBE, Source
from build_farm.toolchains.nvrtc.installation import Tools

# The seed goes into the names in anonymous namespaces.
_FLAGS = ("--no-cache", "--device-as-default-execution-space", "--frandom-seed=1")
_OUT_OF_MEMORY = 1
# As libcu++ has them.
_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}
# NVRTC has no C library. HIP's headers declare these types, so a file for both vendors expects them.
_PRELUDE = "".join(f"typedef signed {it} int{n}_t; typedef unsigned {it} uint{n}_t;\n" for n, it in _INTEGERS.items())
_PRELUDE += PROBE + "template <class Signature> __device__ char __build_farm_kernel;\n"
_HEADERS = {
    # `assert` is built in.
    **dict.fromkeys(("stdint.h", "assert.h", "cassert"), ""),
    "cstdint": f"namespace std {{ {''.join(f'using ::int{n}_t; using ::uint{n}_t; ' for n in _INTEGERS)}}}\n",
}


class NvrtcCompiler(CppCompiler):
    toolchain = "nvrtc"
    refused_flags: ClassVar = CppCompiler.refused_flags | {
        r"(-G|--device-debug|-lineinfo|--generate-line-info)$": "remove it, since NVRTC would put paths into the cubin",
    }

    # NVRTC ignores SOURCE_DATE_EPOCH, and does not let these macros be redefined.
    refused_code: ClassVar = CppCompiler.refused_code | {
        r"__(DATE|TIME|TIMESTAMP)__": "remove it, since each build with NVRTC would give other bytes"
    }

    @cached_property
    def _tools(self) -> Tools:
        return msgspec.json.decode(self.tools, type=Tools)

    @cached_property
    def _library(self) -> Any:
        ctypes.CDLL(self._tools.builtins)  # NVRTC opens it by its bare name.
        library = ctypes.CDLL(self._tools.library)
        library.nvrtcGetErrorString.restype = c_char_p
        return library

    def header_folders(self) -> list[Place]:
        return [cuda := Place(".cuda", self._tools.headers), cuda.joined("cccl")]

    def run(self, sandbox: Sandbox, source: Source, text: str, function: str) -> Output | Failed:
        # As Triton does, allow the instructions that only this one architecture has.
        architecture = self.target.name + ("a" if version_of(self.target.name) >= (9, 0) else "")
        options = [f"--gpu-architecture={architecture}", *_FLAGS, *source.flags, *(f"-I{it}" for it in source.include)]
        names = [f"&{function}", f"&__build_farm_kernel<decltype(__build_farm::signature(&{function}))>"]
        library, program = self._library, c_void_p()
        headers = len(_HEADERS), _strings(list(_HEADERS.values())), _strings(list(_HEADERS))
        library.nvrtcCreateProgram(byref(program), os.fsencode(_PRELUDE + text), b"kernel.cu", *headers)
        try:
            for name in names:
                library.nvrtcAddNameExpression(program, name.encode())
            with contextlib.chdir(sandbox.folder):
                status = library.nvrtcCompileProgram(program, len(options), _strings(options))
            if status == _OUT_OF_MEMORY:
                raise MemoryError
            log = self._get(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            # Spell positions as other compilers do, which editors and CI recognize.
            log = re.sub(r"^(\S.*?)\((\d+)\): ", r"\1:\2: ", log, flags=re.M)
            log = re.sub(r"^__nv_name_map:\d+", f"{FUNCTION_FILE}:1", log, flags=re.M)
            if failure := failure_in(log, ["nvrtc", *options]):
                return failure
            if status:
                cause = library.nvrtcGetErrorString(status).decode()
                return Failed("compile", f"{cause}\n{log[:400]}".strip(), cause)
            return Output(self._get(program, "CUBIN"), *(self._lowered(program, name) for name in names))
        finally:
            library.nvrtcDestroyProgram(byref(program))

    def _get(self, program: c_void_p, what: str) -> bytes:
        size = c_size_t()
        getattr(self._library, f"nvrtcGet{what}Size")(program, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(self._library, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    def _lowered(self, program: c_void_p, name: str) -> str:
        symbol = c_char_p()
        self._library.nvrtcGetLoweredName(program, name.encode(), byref(symbol))
        return (symbol.value or b"").decode()


COMPILER = NvrtcCompiler


def _strings(texts: Sequence[str]) -> Any:
    return (c_char_p * len(texts))(*map(os.fsencode, texts))
