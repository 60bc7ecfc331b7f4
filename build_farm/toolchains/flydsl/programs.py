"""Intercepts the IR that FlyDSL's front end passes to its compiler.

A kernel is arbitrary Python, so no walk of its source could tell all that it depends on. Its IR can.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, cast

from flydsl.compiler import get_backend
from flydsl.compiler.kernel_function import CompilationContext
from flydsl.expr.typing import Constexpr
from flydsl.utils import env

from build_farm._patch import patch, private
from build_farm.model.encoding import digest_of, fingerprint
from build_farm.toolchains.flydsl import compat, factories, settings
from build_farm.toolchains.flydsl.constants import encode
from build_farm.toolchains.flydsl.launches import LaunchRequest

_compile = private(compat.jit_function, "MlirCompiler.compile")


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
    knobs: settings.Settings
    passes: tuple[str, ...]

    @cached_property
    def digest(self) -> str:
        """Names a variant's code, apart from its settings. Releases of every format store it."""
        libraries = [digest_of(Path(path).read_bytes()) for path in self.libraries]
        hints = {name: encode(value) for name, value in self.hints.items()}
        return fingerprint(compat.VERSION, self.target, self.text, hints, libraries)

    @property
    def ir_digest(self) -> str:
        """Covers all that the compiler reads."""
        return fingerprint(self.digest, self.knobs, self.passes)

    def lower(self) -> Any:
        """Run FlyDSL's compiler, in the current MLIR context."""
        # FlyDSL 0.3 lists its passes only now.
        if "config" not in self.keywords and _passes(self.hints) != self.passes:
            raise RuntimeError("FlyDSL's passes were replaced only during the launch; replace them in a `setup` module")
        with CompilationContext.compile_hints(self.hints):
            return _compile(compat.as_source(self.located), **self.keywords)


def _passes(hints: dict[str, Any]) -> tuple[str, ...]:
    return tuple(get_backend().pipeline_fragments(compile_hints=hints))


# Takes the place of FlyDSL's compiler.
Handler = Callable[[Program], Any]
HANDLER: ContextVar[Handler | None] = ContextVar("handler", default=None)
_libraries: ContextVar[tuple[str, ...]] = ContextVar("libraries", default=())


class _StopError(BaseException):
    """Carries a program out of the call that made it."""


def install(default: Handler) -> None:
    """Replace FlyDSL's compiler. `default` handles a program that does not come from a call of a @jit function."""
    compiler, jit = compat.jit_function.MlirCompiler, compat.jit_function.JitFunction

    def compile_(source: Any, **keywords: Any) -> Any:
        operation, target = compat.parsed(source).operation, get_backend().target.arch
        hints = settings.with_llvm_options(CompilationContext.get_compile_hints())
        text, located = (operation.get_asm(enable_debug_info=positions) for positions in (False, True))
        libraries = tuple(keywords.get("link_libs") or _libraries.get())
        knobs = settings.Variables(target).current()
        program = Program(text, located, target, hints, libraries, keywords, knobs, _passes(hints))
        return (HANDLER.get() or default)(program)

    patch(compiler, "compile", staticmethod(compile_))
    if prepare := getattr(compiler, "prepare", None):

        def record_libraries(module: Any, **keywords: Any) -> Any:
            _libraries.set(tuple(keywords.get("link_libs") or ()))
            return prepare(module, **keywords)

        compiler.prepare = staticmethod(record_libraries)
    # FlyDSL's disk cache holds pickles, keeps a binary that came with an error, and would hide a launch from us.
    patch(jit, "_ensure_cache_manager", lambda self, owner=None: setattr(self, "cache_manager", None))
    patch(type(env.runtime), "run_only", False)
    factories.watch()
    settings.watch_llvm_options()
    _tell_zeros_apart()


def _tell_zeros_apart() -> None:
    """FlyDSL keys its in-memory caches by a constexpr's type and value, under which -0.0 equals 0.0."""

    def signature(value: Any) -> Any:
        return (float, "-0.0") if type(value) is float and not value and str(value) == "-0.0" else original(value)

    original = patch(Constexpr, "_scalar_cache_signature", staticmethod(signature))


def front_end(request: LaunchRequest) -> Program:
    """Run FlyDSL's front end alone. Raises whatever the kernel's code raises."""

    def stop(program: Program) -> NoReturn:
        raise _StopError(program)

    token = HANDLER.set(stop)
    try:
        with CompilationContext.compile_hints(request.hints):
            compat.call_uncached(request.jit, (*request.owner, *request.call.args), request.call.kwargs)
    except _StopError as stopped:
        return cast(Program, stopped.args[0])
    finally:
        HANDLER.reset(token)
    raise RuntimeError(f"FlyDSL {compat.VERSION} produced no IR for {request.jit.func.__name__}")
