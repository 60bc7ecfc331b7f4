"""Which of the functions that a release names preflight may call: those that this machine has, and that are users'."""

import dataclasses
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import PurePath
from types import ModuleType
from typing import Any

import msgspec
from msgspec.structs import replace

from build_farm.model.calls import AnyOperand, Collection, Operand
from build_farm.model.errors import NotImportableError
from build_farm.model.release import HostCall, Shard
from build_farm.model.variants import Specialization

LIBRARY_CODE = "it names a function of Python, torch, Triton or numpy, which preflight does not call"
_LIBRARIES = sys.stdlib_module_names | {"torch", "triton", "numpy", "build_farm"}

# Imports a `MODULE:NAME`, or raises NotImportableError.
Resolver = Callable[[str], Any]


def replayable(call: HostCall, resolve: Resolver) -> HostCall | None:
    """Import what the call names, and return it with its files located. None if any is missing, or a library's."""
    module, _, name = call.function.rpartition(":")
    located = replace(call, function=f"{_located(module)}:{name}", setup=tuple(map(_located, call.setup)))
    alternatives = (*call.call.positional, *call.call.named.values(), *call.call.data.values())
    names = [located.function, *_refs(operand for operands in alternatives for operand in operands)]
    if any(map(_is_library, (*call.setup, *(name.rpartition(":")[0] for name in names)))):
        return None
    try:
        return None if any(is_library_code(resolve(name)) for name in names) else located
    except NotImportableError:
        return None


def is_library_code(value: object) -> bool:
    """It goes by where the object was defined, since a user's module may have imported it."""
    return _is_library(_home_of(value))


def names_library_code(specialization: Specialization, resolve: Resolver, language: tuple[str, ...] = ()) -> bool:
    """Whether making a variant's constants, or running its front end, could call a library's function.

    The modules of the compiler's `language` do not count: kernels take its layouts and functions as constants.
    """
    for form in _references(msgspec.to_builtins(specialization)):
        value = resolve(str(form["ref"]))
        is_record = isinstance(value, type) and (dataclasses.is_dataclass(value) or issubclass(value, tuple))
        if "fields" in form and not is_record:
            return True
        if is_library_code(value) and not _home_of(value).startswith(language):
            return True
    return False


def _references(value: object) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        if "ref" in value:
            yield value
        value = list(value.values())
    for item in value if isinstance(value, list | tuple) else ():
        yield from _references(item)


def has_host_module(shard: Shard) -> bool:
    """Whether `replayable` has imported a module whose host code may make the shard's kernel, or its whole module."""
    places = {_located(call.function.rpartition(":")[0]) for call in shard.calls.values()}
    return any(place in sys.modules or (os.path.isabs(place) and _is_imported(place)) for place in places)


def _is_imported(file: str) -> bool:
    modules = (module for module in list(sys.modules.values()) if type(module) is ModuleType)
    return any(vars(module).get("__file__") == file for module in modules)


def _located(place: str) -> str:
    """A manifest names a file from its own folder, which a release does not know. Look for it on the module path."""
    parts = PurePath(place).parts if place.endswith(".py") else ()
    paths = (os.path.join(folder, *parts[start:]) for start in range(len(parts)) for folder in sys.path)
    return next((os.path.abspath(path) for path in paths if os.path.isfile(path)), place)


def _refs(operands: Iterable[AnyOperand]) -> Iterator[str]:
    for operand in operands:
        if isinstance(operand, Collection):
            yield from _refs(operand.items.values())
        elif isinstance(operand, Operand) and operand.kind == "ref":
            yield str(operand.value)


def _home_of(value: object) -> str:
    """The module that defines a function, class or module. Empty for plain data."""
    if isinstance(value, partial):
        return _home_of(value.func)
    if isinstance(value, ModuleType):
        return value.__name__
    return str(getattr(value, "__module__", None) or type(value).__module__) if callable(value) else ""


def _is_library(module: str) -> bool:
    return not module.endswith(".py") and module.partition(".")[0] in _LIBRARIES
