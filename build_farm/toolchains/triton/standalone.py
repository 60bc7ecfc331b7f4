"""Writes a kernel that no build could import, such as one that a factory made, as a module of its own."""

import ast
import importlib.machinery
import inspect
import linecache
import sys
import textwrap
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITCallable, JITFunction

from build_farm.model.encoding import digest_of, hex_of
from build_farm.model.recording import SOURCES_FOLDER
from build_farm.toolchains.common.imports import module_name
from build_farm.toolchains.triton.identity import identify
from build_farm.toolchains.triton.launches import place_of

_HEADER = '''"""`{name}`, as `build-farm record` saw it."""

from __future__ import annotations

import types as _types

import triton as _triton
'''
_INDUCTOR = "torch._inductor."
# Of a file. Inductor names a kernel after every op in it, which may be more than a file system takes.
_LONGEST_NAME = 80
_JIT_OPTIONS = ("version", "do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


class _NotWritableError(Exception):
    pass


def recorded_place(jit: Any, identity: str, keep: Callable[[str, str], None]) -> str | None:
    """Name a kernel for a recording. If no build could import it, pass a file's path and text to `keep`."""
    if not importable_as(jit) and (source := _written(jit, identity)):
        keep(*source)
        return f"{source[0]}:{jit.__name__}"
    name = jit.__module__
    is_made_up = name == module_name(name) and (name.startswith(_INDUCTOR) or not _is_found(name))
    return None if is_made_up else place_of(jit)


def importable_as(jit: Any) -> str | None:
    """The name under which a build can import a kernel, without running the program that launched it."""
    return place_of(jit) if _is_importable(jit.__module__) else None


def _is_importable(name: str) -> bool:
    """False for a script, a test that pytest has rewritten, a zipped module, and one with a made-up name.

    Also for Inductor's modules: it generates most of them, and a build should need no torch for its helpers.
    """
    loader = type(getattr(sys.modules.get(name), "__loader__", None)).__module__
    is_plain = "pytest" not in loader and loader != "zipimport" and not name.startswith(_INDUCTOR)
    return name in sys.modules and name == module_name(name) and is_plain and _is_found(name)


def _is_found(name: str) -> bool:
    """Whether importing this name afresh would give the package that has it now."""
    top = name.partition(".")[0]
    specs = (finder.find_spec(top, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
    found: importlib.machinery.ModuleSpec | None = next(filter(None, specs), None)
    loaded = getattr(sys.modules.get(top), "__spec__", None)
    return found is not None and loaded is not None and found.origin == loaded.origin


def _written(jit: Any, identity: str) -> tuple[str, str] | None:
    """Return a path from a recording's folder, and the text of a module in which the kernel has this identity."""
    try:
        module = _Module()
        module.bind(jit.__name__, jit)
        text = "\n".join([_HEADER.format(name=jit.__qualname__), *module.statements, ""])
        path = f"{SOURCES_FOLDER}/{jit.__name__[:_LONGEST_NAME]}_{hex_of(digest_of(text.encode()))[:12]}.py"
        linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
        exec(compile(text, path, "exec"), namespace := {"__name__": SOURCES_FOLDER})
    except Exception:  # Writing it may also run into whatever its values' own code raises.
        return None
    return (path, text) if identify(namespace[jit.__name__]).digest == identity else None


class _Module:
    def __init__(self) -> None:
        self.statements: list[str] = []
        self._bound: dict[str, Any] = {}
        self._members: set[tuple[str, str]] = set()

    def bind(self, name: str, value: Any) -> None:
        if name in self._bound:
            if self._bound[name] is not value and self._expression(self._bound[name]) != self._expression(value):
                raise _NotWritableError(name)
            return
        if isinstance(value, JITCallable | FunctionType) and name == value.__name__ and not _place(value):
            self._bound[name] = value
            self._define(value)
        else:
            self.statements.append(self._assignment(name, value))
            self._bound[name] = value

    def _assignment(self, name: str, value: Any) -> str:
        if isinstance(value, ModuleType) and _is_importable(value.__name__):
            return f"import {value.__name__} as {name}"
        if isinstance(value, ModuleType):  # It gets the members that the kernels read.
            return f"{name} = _types.ModuleType({value.__name__!r})"
        if place := _place(value):
            return f"from {place[0]} import {place[1]} as {name}"
        return f"{name} = {self._expression(value)}"

    def _expression(self, value: Any) -> str:
        kind = type(value)
        if value is None or kind in (bool, int, str, bytes):
            return repr(value)
        if kind is float:
            return f"float({repr(value)!r})"
        if kind in (tuple, list):
            return ("({})" if kind is tuple else "[{}]").format(
                "".join(f"{self._expression(item)}, " for item in value)
            )
        if kind is dict:
            return "{" + ", ".join(f"{self._expression(k)}: {self._expression(v)}" for k, v in value.items()) + "}"
        if kind is tl.constexpr:
            return f"_triton.language.constexpr({self._expression(value.value)})"
        if kind is tl.dtype:
            return f"_triton.language.dtype({value.name!r})"
        if isinstance(value, JITCallable | FunctionType | type) and (_place(value) or kind is not type):
            self.bind(value.__name__, value)
            return str(value.__name__)
        raise _NotWritableError(kind.__name__)

    def _define(self, value: Any) -> None:
        function = value.fn if isinstance(value, JITCallable) else value
        source = value.src if isinstance(value, JITCallable) else textwrap.dedent(inspect.getsource(value))
        definition = ast.parse(source).body[0]
        if not isinstance(definition, ast.FunctionDef) or definition.decorator_list:
            raise _NotWritableError(value.__name__)
        parameters = inspect.signature(function).parameters
        # A default was evaluated in the factory, whose variables are gone.
        defaults = dict(zip(reversed(definition.args.args), reversed(definition.args.defaults), strict=False))
        for parameter, default in defaults.items():
            if isinstance(default, ast.Name):
                self.bind(default.id, parameters[parameter.arg].default)
        scope = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
        names = {node.id for node in ast.walk(definition) if isinstance(node, ast.Name)}
        own = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
        for name in sorted(names & scope.keys()):
            # Triton reads a constexpr of the module until the kernel has assigned that name.
            if name not in own or isinstance(scope[name], tl.constexpr | ModuleType | JITCallable):
                self.bind(name, scope[name])
        for node in ast.walk(definition):
            if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in scope:
                self._copy_member(node.value.id, node.attr)
        self.statements.append(f"\n{self._decorator(value)}{source.rstrip()}\n")

    def _copy_member(self, name: str, member: str) -> None:
        module = self._bound.get(name)
        is_copied = isinstance(module, ModuleType) and not _is_importable(module.__name__)
        if is_copied and hasattr(module, member) and (name, member) not in self._members:
            self._members.add((name, member))
            self.statements.append(f"{name}.{member} = {self._expression(getattr(module, member))}")

    def _decorator(self, value: Any) -> str:
        if not isinstance(value, JITFunction):
            return "@_triton.constexpr_function\n" if isinstance(value, JITCallable) else ""
        options = {name: getattr(value, name) for name in _JIT_OPTIONS} | {"repr": value._repr}
        arguments = ", ".join(f"{name}={self._expression(item)}" for name, item in options.items() if item)
        if not value.is_gluon():
            return f"@_triton.jit({arguments})\n"
        self.statements.append("import triton.experimental.gluon as _gluon")
        return f"@_gluon.jit({arguments})\n"


def _place(value: Any) -> tuple[str, str] | None:
    """The module and the name under which a function or class can be imported."""
    if isinstance(value, JITCallable | FunctionType | type):
        module, name = value.__module__, value.__name__
        if getattr(sys.modules.get(module), name, None) is value and _is_importable(module):
            return module, name
    return None
