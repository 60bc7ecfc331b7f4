"""Guards on the two ways into a compiler: `triton.compile`, and the C compiler that builds Triton's shims."""

import importlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from build_farm._patch import patch
from build_farm.model.errors import CompileRefusedError
from build_farm.model.recording import Line
from build_farm.model.targets import target_name
from build_farm.serving.misses import Miss, decide_miss
from build_farm.serving.session import SESSION
from build_farm.toolchains.common.imports import module_name
from build_farm.toolchains.triton.launches import unservable_line
from build_farm.trace.commands import unwatched

# Set during a launch that the policy has permitted to compile.
LAUNCHING = ContextVar("launching", default=False)
_REMEDY = "To permit that, allow the kernel's module, or set on_miss to `compile`."


def check_shim(what: str) -> None:
    """Refuse to build a shim if no kernel may compile. Only kernels that are compiled at run time need one."""
    if SESSION.policy.strict and not SESSION.policy.allow:
        raise CompileRefusedError(f"{what} needs a C compiler, and a release is active. {_REMEDY}")


def install() -> None:
    def guarded_build(name: str, *args: Any, **kwargs: Any) -> Any:
        check_shim(f"Triton's module `{name}`")
        with unwatched():
            return build(name, *args, **kwargs)

    watch_compiles(_decide)
    build = patch(importlib.import_module("triton.runtime.build"), "_build", guarded_build)


def watch_compiles(handle: Callable[[Line, Miss], None]) -> None:
    """Call `handle` before each compile that the program starts itself."""

    # Programs import `compile` and `compile_module_from_src` by name, so patching those would miss some callers.
    # Each starts by calling a function of its module, which is looked up on every call.
    def guarded_cache_key(source: Any, backend: Any, *args: Any, **kwargs: Any) -> Any:
        if not LAUNCHING.get():
            handle(*_miss_of(source, backend.target))
        return cache_key(source, backend, *args, **kwargs)

    cache_key = patch(importlib.import_module("triton.compiler.compiler"), "get_cache_key", guarded_cache_key)


def _decide(line: Line, miss: Miss) -> None:
    SESSION.record(line)  # Even if it is refused, since this line adds no variant to a build.
    decide_miss(miss)
    miss.report_compiled()


def _miss_of(source: Any, target: Any) -> tuple[Line, Miss]:
    module = module_name(source.fn.__module__) if hasattr(source, "fn") else "(IR)"
    name = target_name(target.arch if target.backend == "hip" else f"sm_{target.arch}")
    line = unservable_line(
        f"{module}:{source.name}", name, "it is compiled by a call of triton.compile, not by a launch"
    )
    message = f"{line.kernel} cannot be served: {line.unservable}. {_REMEDY if SESSION.policy.strict else ''}"
    return line, Miss([module], lambda: line, lambda: CompileRefusedError(message.rstrip()))
