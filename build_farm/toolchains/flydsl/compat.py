"""What differs between FlyDSL 0.3 and 0.5."""

import copy
import importlib
from collections.abc import Callable
from typing import Any

import flydsl
from flydsl._mlir import ir

# In both packages a function hides the module of the same name.
jit_function: Any = importlib.import_module("flydsl.compiler.jit_function")
autotune: Any = importlib.import_module("flydsl.autotune")

VERSION: str = flydsl.__version__
SUPPORTED = ["0", "3"] <= VERSION.split(".")[:2] <= ["0", "5"]
UNSUPPORTED = f"build-farm supports FlyDSL 0.3.1 to 0.5, and this is {VERSION}"
_ENTRY = "_compile_or_execute" if hasattr(jit_function.JitFunction, "_compile_or_execute") else "__call__"
_enter = getattr(jit_function.JitFunction, _ENTRY)

# Takes a @jit function, its arguments, and what goes on with the call as FlyDSL would.
Around = Callable[[Any, tuple[Any, ...], dict[str, Any], Callable[[], Any]], Any]


def wrap_calls(around: Around) -> None:
    """Send every call of a @jit function through `around`, but for one that another inlines."""

    def call(jit: Any, /, *args: Any, **kwargs: Any) -> Any:
        if ir.Context.current is not None:
            return _enter(jit, *args, **kwargs)
        own = (args, kwargs) if _ENTRY == "__call__" else args
        return around(jit, own[0], own[1], lambda: _enter(jit, *args, **kwargs))

    setattr(jit_function.JitFunction, _ENTRY, call)


def call_afresh(jit: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """As if this process had compiled nothing of it."""
    own = copy.copy(jit)
    own._mem_cache, own._call_state_cache, own._used_global_vals = {}, {}, {}
    if _ENTRY == "__call__":
        _enter(own, *args, **kwargs)
    else:
        _enter(own, args, kwargs, execute=False)


def parsed(source: Any) -> Any:
    """The module that `MlirCompiler.compile` is given: as it is, or as text."""
    return ir.Module.parse(source) if isinstance(source, str) else source


def as_source(text: str) -> Any:
    return ir.Module.parse(text) if _ENTRY == "__call__" else text
