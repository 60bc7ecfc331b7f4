"""Functions that make @jit functions, as `make_gemm(tile_m=64)` does. Their arguments are a variant's config."""

import inspect
import sys
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any

from build_farm._patch import patch
from build_farm.toolchains.flydsl.compat import jit_function

_made: ContextVar[list[Any] | None] = ContextVar("made", default=None)


@dataclass(frozen=True)
class FactoryCall:
    factory: Any
    # Every named parameter's default, or `inspect.Parameter.empty`.
    defaults: dict[str, Any]
    arguments: dict[str, Any]


def watch() -> None:
    """Record on each new @jit function the call of the factory that makes it."""

    def initialize(jit: Any, function: Any, *args: Any, **kwargs: Any) -> None:
        name = function.__qualname__
        original(jit, function, *args, **kwargs)
        jit._build_farm_factory_call = _enclosing_call(name, function.__globals__, sys._getframe(1))
        if (made := _made.get()) is not None:
            made.append(jit)

    original = patch(jit_function.JitFunction, "__init__", initialize)


def factory_call_of(jit: Any) -> FactoryCall | None:
    factory_call: FactoryCall | None = getattr(jit, "_build_farm_factory_call", None)
    return factory_call


def defaults_of(factory: Any) -> dict[str, Any]:
    parameters = inspect.signature(factory).parameters.values()
    return {p.name: p.default for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def _enclosing_call(name: str, scope: dict[str, Any], frame: FrameType | None) -> FactoryCall | None:
    outer, inside, _ = name.partition(".<locals>.")
    if not inside or not callable(factory := scope.get(outer)):
        return None
    while frame and not (frame.f_globals is scope and frame.f_code.co_qualname == outer):
        frame = frame.f_back
    if frame is None:
        return None
    defaults, variables = defaults_of(factory), frame.f_locals
    return FactoryCall(factory, defaults, {name: variables[name] for name in defaults if name in variables})


def make(factory: Any, arguments: Mapping[str, Any], name: str) -> Any | None:
    """Call a factory, and return the @jit function of this name that it returns or wraps."""
    made: list[Any] = []
    token = _made.set(made)
    try:
        # A caching decorator may answer without running the factory.
        for function in dict.fromkeys((factory, inspect.unwrap(factory))):
            result = function(**arguments)
            for jit in (*(result if isinstance(result, tuple | list) else [result]), *made):
                if isinstance(jit, jit_function.JitFunction) and jit.func.__name__ == name:
                    return jit
        return None
    finally:
        _made.reset(token)
