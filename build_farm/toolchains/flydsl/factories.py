"""Functions that make @jit functions, as `make_gemm(tile_m=64)` does. Their arguments are a variant's config."""

import inspect
import sys
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any

from build_farm.toolchains.flydsl.compat import jit_function

_INSIDE = ".<locals>."
_made: ContextVar[list[Any] | None] = ContextVar("made", default=None)


@dataclass(frozen=True)
class FactoryCall:
    factory: Any
    # Every named parameter's default, or `inspect.Parameter.empty`.
    defaults: dict[str, Any]
    arguments: dict[str, Any]


def watch() -> None:
    initialize = jit_function.JitFunction.__init__

    def noting(jit: Any, function: Any, *args: Any, **kwargs: Any) -> None:
        name = function.__qualname__
        initialize(jit, function, *args, **kwargs)
        jit._build_farm_making = _making(name, function.__globals__, sys._getframe(1))
        if (made := _made.get()) is not None:
            made.append(jit)

    jit_function.JitFunction.__init__ = noting


def factory_call_of(jit: Any) -> FactoryCall | None:
    factory_call: FactoryCall | None = getattr(jit, "_build_farm_making", None)
    return factory_call


def defaults_of(factory: Any) -> dict[str, Any]:
    parameters = inspect.signature(factory).parameters.values()
    return {p.name: p.default for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def _making(name: str, scope: dict[str, Any], frame: FrameType | None) -> FactoryCall | None:
    outer, inside, _ = name.partition(_INSIDE)
    if not inside or not callable(factory := scope.get(outer)):
        return None
    while frame and not (frame.f_globals is scope and frame.f_code.co_qualname == outer):
        frame = frame.f_back
    if frame is None:
        return None
    defaults, variables = defaults_of(factory), frame.f_locals
    return FactoryCall(factory, defaults, {name: variables[name] for name in defaults if name in variables})


def make(factory: Any, arguments: Mapping[str, Any], name: str) -> Any | None:
    """The @jit function of this name that the factory makes, whether it returns it or wraps it."""
    made: list[Any] = []
    token = _made.set(made)
    try:
        result = factory(**arguments)
        if not _among(_held_by(result) + made, name) and hasattr(factory, "__wrapped__"):
            result = inspect.unwrap(factory)(**arguments)  # A cache has answered.
    finally:
        _made.reset(token)
    return _among(_held_by(result) + made, name)


def _held_by(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple | list) else [result]


def _among(found: list[Any], name: str) -> Any | None:
    return next((j for j in found if isinstance(j, jit_function.JitFunction) and j.func.__name__ == name), None)
