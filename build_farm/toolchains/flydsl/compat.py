"""The differences between the supported versions of FlyDSL."""

import copy
import importlib
from collections.abc import Callable
from typing import Any

import flydsl

from build_farm._patch import UnsupportedVersionError, is_supported, patch, private

# In both packages a function hides the module of the same name.
jit_function: Any = importlib.import_module("flydsl.compiler.jit_function")
autotune: Any = importlib.import_module("flydsl.autotune")
ir = private(flydsl, "_mlir.ir")

VERSION: str = flydsl.__version__
SUPPORTED, UNSUPPORTED = is_supported(flydsl), str(UnsupportedVersionError("flydsl"))
_ENTRY = "_compile_or_execute" if hasattr(jit_function.JitFunction, "_compile_or_execute") else "__call__"
_enter = private(jit_function.JitFunction, _ENTRY)

# Takes a @jit function, its arguments, and a function that continues the call in FlyDSL.
Around = Callable[[Any, tuple[Any, ...], dict[str, Any], Callable[[], Any]], Any]


def wrap_calls(around: Around) -> None:
    """Send every call of a @jit function through `around`, except calls that another one inlines."""

    def call(jit: Any, /, *args: Any, **kwargs: Any) -> Any:
        if ir.Context.current is not None:
            return _enter(jit, *args, **kwargs)
        positional, named = (args, kwargs) if _ENTRY == "__call__" else args[:2]
        return around(jit, positional, named, lambda: _enter(jit, *args, **kwargs))

    patch(jit_function.JitFunction, _ENTRY, call)


def call_uncached(jit: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Call a @jit function without its in-memory caches."""
    uncached = copy.copy(jit)
    patch(uncached, "_mem_cache", {})
    uncached._call_state_cache, uncached._used_global_vals = {}, {}  # 0.5 has neither.
    if _ENTRY == "__call__":
        _enter(uncached, *args, **kwargs)
    else:
        _enter(uncached, args, kwargs, execute=False)


def parsed(source: Any) -> Any:
    """Return the module that `MlirCompiler.compile` was given, which may be text."""
    return ir.Module.parse(source) if isinstance(source, str) else source


def as_source(text: str) -> Any:
    return text if hasattr(jit_function.MlirCompiler, "prepare") else ir.Module.parse(text)
