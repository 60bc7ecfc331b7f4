"""Inductor's C++ kernels, which it makes for a graph's work on the CPU. They are recorded and served as host code."""

import platform
import sysconfig
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from build_farm._patch import patch, private
from build_farm.model.encoding import fingerprint, hex_of
from build_farm.model.recording import RECORDING_FORMAT, Line
from build_farm.serving.host import cpp_compiles
from build_farm.serving.misses import Miss
from build_farm.serving.session import SESSION
from build_farm.toolchains.inductor import compat
from build_farm.toolchains.inductor.serve import host_files, policy
from build_farm.trace.commands import Compile

# The flags in /proc/cpuinfo that name instructions which a compiler may choose. Inductor builds for the native CPU.
_INSTRUCTION_SETS = ("sse", "ssse", "avx", "amx", "fma", "f16c", "bmi", "gfni", "asimd", "sve", "bf16", "i8mm")


def patch_cache(codecache: Any) -> None:
    def load_async(cache: Any, main_code: str, *args: Any, **kwargs: Any) -> Callable[[], Any]:
        if issubclass(cache, wrappers):
            _note_wrapper()
            return load.__func__(cache, main_code, *args, **kwargs)  # type: ignore[no-any-return]
        inputs = {name: value for name, value in sorted(kwargs.items()) if name != "submit_fn"}
        key = hex_of(fingerprint(cache.__name__, main_code, repr((args, inputs)), _abi()))[:32]
        name = f"cpp/{key}/{_cpu()}.so"
        if served := host_files.restored(name):
            SESSION.statistics.counter(policy.NAME, "hits")()
            return _recording(name, lambda: private(cache, "_load_library")(str(served[0]), key))
        if policy.is_refused():
            why = "was recorded on another kind of CPU" if host_files.restored(f"cpp/{key}/") else "is not served"
            remedy = "Record it on such a machine, and serve it from a signed release or with `--allow-host-code`."
            policy.refuse(f"torch.compile would compile a C++ kernel that {why}. {remedy}")
        return _recording(name, load.__func__(cache, main_code, *args, **kwargs))

    wrappers = private(codecache, "CppWrapperCodeCache")
    load = patch(private(codecache, "CppCodeCache"), "load_async", classmethod(load_async))
    cpp_compiles.claim(_miss_of)


def _note_wrapper() -> None:
    why = "`cpp_wrapper` compiles the paths of the kernels' files into each graph"
    if target := host_files.current_target():
        SESSION.record(Line(RECORDING_FORMAT, f"{policy.NAME}:cpp_wrapper", target, unservable=why))
    if policy.is_refused():
        policy.refuse(f"torch.compile would compile a graph that cannot be served: {why}.")


def _recording(name: str, load: Callable[[], Any]) -> Callable[[], Any]:
    def recording() -> Any:
        library = load()  # An extension module, or one of ctypes.
        if SESSION.policy.record:
            host_files.record(name, Path(vars(library).get("__file__") or library._name).read_bytes())
        return library

    return recording


def _miss_of(command: Compile) -> Miss | None:
    """Claim every compile that Inductor starts, also its tests of the compiler and its CUTLASS kernels."""
    if not any(module.startswith("torch._inductor") for module in command.modules):
        return None
    # What its C++ builder makes is recorded as host code, or is needed only to generate code.
    line = None if "torch._inductor.cpp_builder" in command.modules else cpp_compiles.line_of(command)
    return policy.miss_of(f"torch.compile would run {command.compiler}, and a release is active.", line)


def patch_code_generator(cpp: Any) -> None:
    """Refuse before Inductor generates C++, since it asks the compiler questions to do so."""

    def codegen_node(*args: Any, **kwargs: Any) -> Any:
        if policy.is_refused():
            policy.refuse_without_graph("generate and compile a C++ kernel")
        return generate(*args, **kwargs)

    generate = patch(private(cpp, "CppScheduling"), "codegen_node", codegen_node)


@cache
def _abi() -> tuple[str, str]:
    return compat.inductor("codecache.torch_key")().hex(), sysconfig.get_config_var("SOABI")


@cache
def _cpu() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    flags = next((line.partition(":")[2].split() for line in lines if line.startswith(("flags", "Features"))), [])
    instructions = sorted(flag for flag in flags if flag.startswith(_INSTRUCTION_SETS))
    return f"{platform.machine()}-{hex_of(fingerprint(instructions))[:8]}"
