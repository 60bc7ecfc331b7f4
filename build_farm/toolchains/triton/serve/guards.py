"""Guards on the two ways into a compiler: `triton.compile`, and the C compiler that builds Triton's shims."""

import importlib
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import triton

from build_farm._patch import patch, private
from build_farm.model.errors import CompileRefusedError
from build_farm.model.targets import Target
from build_farm.serving.misses import decide_miss
from build_farm.serving.session import SESSION
from build_farm.toolchains.triton.serve.direct import DirectCompile, IrCompile, Keep, target_of
from build_farm.trace.commands import unwatched

# Set during a launch, or other work, that the policy has permitted to compile.
LAUNCHING = ContextVar("launching", default=False)
_REMEDY = "To permit that, allow the kernel's module, or set on_miss to `compile`."


class Request(NamedTuple):
    """The arguments of a call of `triton.compile`."""

    source: Any
    target: Target
    options: Any

    def resolved(self, keep: Keep | None) -> DirectCompile | IrCompile:
        if isinstance(self.source, triton.compiler.ASTSource):
            return DirectCompile(self.source, self.target, self.options, keep)
        return IrCompile(str(self.source), self.target)


def check_shim(what: str) -> None:
    """Refuse to build a shim if no kernel may compile. Only kernels that are compiled at run time need one."""
    if SESSION.policy.strict and not SESSION.policy.allow:
        raise CompileRefusedError(f"{what} needs a C compiler, and a release is active. {_REMEDY}")


def install() -> None:
    def guarded_build(name: str, *args: Any, **kwargs: Any) -> Any:
        check_shim(f"Triton's module `{name}`")
        with unwatched():
            return build(name, *args, **kwargs)

    intercept_compiles(_serve_or_decide)
    build = patch(importlib.import_module("triton.runtime.build"), "_build", guarded_build)


def intercept_compiles(handle: Callable[[Request, Callable[[], Any]], Any]) -> None:
    """Give each call of `triton.compile` that the program makes to `handle`, with a function that carries it out."""

    def intercepted(source: Any, target: Any, options: Any, *args: Any, **kwargs: Any) -> Any:
        carry_out = partial(original, source, target, options, *args, **kwargs)
        if LAUNCHING.get():
            return carry_out()
        gpu = target or triton.runtime.driver.active.get_current_target()
        return handle(Request(source, target_of(gpu.backend, gpu.arch), options), carry_out)

    # Programs import it by name, so the function itself must change, and not only its module's variable.
    function = private(importlib.import_module("triton.compiler.compiler"), "compile")
    original = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    function.__globals__["_build_farm_compile"] = intercepted
    function.__code__, function.__defaults__ = _forward.__code__, _forward.__defaults__


def _forward(src: Any, target: Any = None, options: Any = None, *args: Any, **kwargs: Any) -> Any:
    return globals()["_build_farm_compile"](src, target, options, *args, **kwargs)


def _serve_or_decide(request: Request, carry_out: Callable[[], Any]) -> Any:
    call = request.resolved(SESSION.record_source if SESSION.policy.record else None)
    if served := call.serve():
        return served
    decide_miss(call.miss)
    kernel = carry_out()
    call.miss.report_compiled()
    return kernel
