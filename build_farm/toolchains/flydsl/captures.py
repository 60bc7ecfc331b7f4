"""Snapshots all that a function can read, so that a trace can skip FlyDSL's front end for a repeated call.

A snapshot holds addresses, so it is valid only within one process.
"""

import sys
from collections.abc import Hashable
from functools import cache, partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from flydsl.compiler.kernel_function import KernelFunction

from build_farm._patch import private
from build_farm.toolchains.flydsl.compat import jit_function

_LIBRARIES = frozenset({"flydsl", "torch", "numpy", "triton", "pandas", "builtins", "logging", "typing", "enum", "abc"})
_SCALARS = frozenset({bool, int, float, str, bytes, type(None)})
# Keeps objects alive, so that their addresses are not reused.
_alive: dict[int, object] = {}


def state_of(value: object) -> Hashable:
    return _state(value, {}, frozenset())


def _state(value: Any, visited: dict[int, tuple[int, object]], names: frozenset[str]) -> Hashable:
    kind = type(value)
    if kind in _SCALARS:
        return repr(value)
    if isinstance(value, tuple | list | set | frozenset) and _SCALARS.issuperset(map(type, value)):
        return repr(value)
    if kind is ModuleType and not _is_library(value.__name__, getattr(value, "__file__", None)):
        members = vars(value)
        # Which members count depends on who reads the module, so each function visits it again.
        return tuple(_state(members[name], visited, names - {name}) for name in sorted(names & members.keys()))
    if id(value) in visited:
        return visited[id(value)][0]
    visited[id(value)] = len(visited), value
    parts = _parts(value)
    if parts is None:
        return "at", id(_alive.setdefault(id(value), value))
    code = value.__code__ if kind is FunctionType else None
    state: tuple[Any, ...] = kind, code, tuple(_state(part, visited, _names(code) if code else names) for part in parts)
    return state


def _parts(value: Any) -> list[Any] | None:
    if isinstance(value, jit_function.JitFunction):
        return [value.func, value.compile_hints]
    if isinstance(value, KernelFunction):
        return [private(value, name) for name in ("_func", "_name", "_known_block_size")]
    if isinstance(value, tuple | list | set | frozenset | dict):
        return [*value, *value.values()] if isinstance(value, dict) else list(value)
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    module = str(getattr(value if isinstance(value, type | FunctionType) else type(value), "__module__", ""))
    if isinstance(value, ModuleType):
        return None
    if module != "types" and _is_library(module, getattr(sys.modules.get(module), "__file__", None)):
        wrapped = getattr(value, "__dict__", {}).get("__wrapped__") if module == "functools" else None
        return None if wrapped is None else [wrapped]
    if isinstance(value, FunctionType):
        read = map(value.__globals__.get, sorted(_names(value.__code__) & value.__globals__.keys()))
        return [value.__defaults__, value.__kwdefaults__, *map(_content, value.__closure__ or ()), *read]
    if isinstance(value, type):
        return [*value.__bases__, *(getattr(member, "__func__", member) for member in vars(value).values())]
    members = getattr(value, "__dict__", None)
    slots = [item for base in type(value).__mro__ for item in vars(base).values() if type(item) is MemberDescriptorType]
    if members is None and not slots:
        return None
    # An instance of a subclass of int or str has a value of its own.
    scalar = [kind.__repr__(value) for kind in (int, float, str, bytes) if isinstance(value, kind)]
    return [type(value), members, *scalar, *(getattr(value, slot.__name__, None) for slot in slots)]


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


@cache
def _is_library(module: str, file: str | None) -> bool:
    top = module.partition(".")[0]
    return top in _LIBRARIES or (
        top in sys.stdlib_module_names and (file or sys.base_prefix).startswith(sys.base_prefix)
    )


@cache
def _names(code: CodeType) -> frozenset[str]:
    return frozenset(code.co_names).union(*(_names(item) for item in code.co_consts if isinstance(item, CodeType)))
