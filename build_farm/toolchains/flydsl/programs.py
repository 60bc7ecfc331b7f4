"""The point between FlyDSL's front end and its compiler, at which we take over.

A kernel is arbitrary Python, so no walk of its source could tell all that it depends on. Its IR can.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from flydsl.compiler import get_backend
from flydsl.compiler.kernel_function import CompilationContext
from flydsl.utils import env

from build_farm.model.encoding import digest_of, fingerprint
from build_farm.toolchains.flydsl import compat, factories
from build_farm.toolchains.flydsl.constants import encode
from build_farm.toolchains.flydsl.launches import Request

_compile = compat.jit_function.MlirCompiler.compile


@dataclass(frozen=True)
class Program:
    """A launcher and its kernels, as FlyDSL is about to compile them."""

    # Without source positions, and with them.
    text: str
    located: str
    target: str
    hints: dict[str, Any]
    libraries: tuple[str, ...]
    keywords: dict[str, Any]

    @cached_property
    def digest(self) -> str:
        libraries = [digest_of(Path(path).read_bytes()) for path in self.libraries]
        hints = {name: encode(value) for name, value in self.hints.items()}
        return fingerprint(compat.VERSION, self.target, self.text, hints, libraries)

    def lower(self) -> Any:
        """Run FlyDSL's compiler, in the current MLIR context."""
        with CompilationContext.compile_hints(self.hints):
            return _compile(compat.as_source(self.located), **self.keywords)


# Returns what stands for the compiled module.
Taker = Callable[[Program], Any]
TAKER: ContextVar[Taker | None] = ContextVar("taker", default=None)
_libraries: ContextVar[tuple[str, ...]] = ContextVar("libraries", default=())


class _StopError(BaseException):
    def __init__(self, program: Program) -> None:
        self.program = program


def install(otherwise: Taker) -> None:
    """`otherwise` takes a program that comes from no call of a @jit function."""
    compiler, jit = compat.jit_function.MlirCompiler, compat.jit_function.JitFunction

    def compile_(source: Any, **keywords: Any) -> Any:
        operation, hints = compat.parsed(source).operation, dict(CompilationContext.get_compile_hints())
        text, located = (operation.get_asm(enable_debug_info=positions) for positions in (False, True))
        libraries = tuple(keywords.get("link_libs") or _libraries.get())
        program = Program(text, located, get_backend().target.arch, hints, libraries, keywords)
        return (TAKER.get() or otherwise)(program)

    compiler.compile = staticmethod(compile_)
    if prepare := getattr(compiler, "prepare", None):

        def noting_libraries(module: Any, **keywords: Any) -> Any:
            _libraries.set(tuple(keywords.get("link_libs") or ()))
            return prepare(module, **keywords)

        compiler.prepare = staticmethod(noting_libraries)
    # FlyDSL's disk cache holds pickles, keeps a binary that came with an error, and would hide a launch from us.
    jit._ensure_cache_manager = lambda self, owner=None: setattr(self, "cache_manager", None)
    type(env.runtime).run_only = False
    factories.watch()


def front_end(request: Request) -> Program:
    """Raises whatever the kernel's own code does."""

    def stop(program: Program) -> NoReturn:
        raise _StopError(program)

    token = TAKER.set(stop)
    try:
        with CompilationContext.compile_hints(request.hints):
            compat.call_afresh(request.jit, (*request.owner, *request.call.args), request.call.kwargs)
    except _StopError as stopped:
        return stopped.program
    finally:
        TAKER.reset(token)
    raise RuntimeError(f"FlyDSL {compat.VERSION} made no IR of {request.jit.func.__name__}")
