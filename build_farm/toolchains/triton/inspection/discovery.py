"""Finds the kernels of a module or package, and the host functions that launch them. It runs in a worker."""

import ast
import inspect
import pkgutil
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from build_farm.model.errors import NotImportableError
from build_farm.toolchains.common.guesses import Discovery, Guess, HostFunction
from build_farm.toolchains.common.imports import import_object
from build_farm.toolchains.triton.constants import encode
from build_farm.toolchains.triton.inspection.type_inference import Uses
from build_farm.toolchains.triton.kernels import Decorated, undecorate

_NOT_LIBRARY = {"__main__", "conftest", "setup", "test", "tests"}


def discover(place: str) -> Discovery:
    """Search `place`, which is `package.module` or `folder/file.py`."""
    unimportable: dict[str, tuple[str, str, str]] = {}
    modules = dict(_modules(place, unimportable))
    trees = {where: _tree(module) for where, module in modules.items()}
    launched = {name for tree in trees.values() for name in _launched(tree)}
    defined = [
        (where, name, decorated)
        for where, module in modules.items()
        for name, value in vars(module).items()
        if (decorated := _as_kernel(value)) and decorated.jit.__module__ == module.__name__
    ]
    called = {
        getattr(node.func, "id", None) or getattr(node.func, "attr", None)
        for _, _, decorated in defined
        for node in ast.walk(decorated.jit.parse())
        if isinstance(node, ast.Call)
    }
    kernels = {
        id(decorated.jit): _guess(name, f"{where}:{name}", decorated)
        for where, name, decorated in defined
        if name in launched or not (name in called or _returns_value(decorated))
    }
    hosts = (host for where, tree in trees.items() for host in _hosts(where, tree))
    return Discovery(tuple(kernels.values()), tuple(hosts), unimportable)


def _modules(place: str, unimportable: dict[str, tuple[str, str, str]]) -> Iterator[tuple[str, ModuleType]]:
    try:
        module = ModuleType(import_object(f"{place}:__name__"))
        vars(module).update(import_object(f"{place}:__dict__"))
    except NotImportableError as error:
        unimportable[place] = error.code, str(error), error.remedy
        return
    yield place, module
    for child in pkgutil.iter_modules([] if place.endswith(".py") else vars(module).get("__path__", [])):
        if child.name.isidentifier() and child.name not in _NOT_LIBRARY:
            yield from _modules(f"{place}.{child.name}", unimportable)


def _as_kernel(value: Any) -> Decorated | None:
    try:
        return undecorate(value)
    except Exception:  # A lazy module or proxy may raise anything when it is asked for an attribute.
        return None


def _tree(module: ModuleType) -> ast.Module:
    try:
        return ast.parse(inspect.getsource(module))
    except (OSError, TypeError):
        return ast.Module([], [])


def _launched(tree: ast.AST) -> set[str]:
    """Return the names that come before `[grid](...)`."""
    calls = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
    return {ast.unparse(call.value).rpartition(".")[2] for call in calls if isinstance(call, ast.Subscript)}


def _returns_value(decorated: Decorated) -> bool:
    return any(isinstance(node, ast.Return) and node.value for node in ast.walk(decorated.jit.parse()))


def _hosts(where: str, tree: ast.Module) -> Iterator[HostFunction]:
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and _launched(node):
            required = node.args.args[: len(node.args.args) - len(node.args.defaults)]
            yield HostFunction(node.name, f"{where}:{node.name}", {p.arg: _placeholder(p) for p in required})


def _placeholder(parameter: ast.arg) -> object:
    kind = ast.unparse(parameter.annotation).rpartition(".")[2] if parameter.annotation else parameter.arg
    return {"int": "K", "float": 1.0, "eps": 1e-6, "bool": False, "dtype": "bf16"}.get(kind, "bf16[M, K]")


def _guess(name: str, place: str, decorated: Decorated) -> Guess:
    uses = Uses(decorated.jit)
    configs = decorated.autotuner.configs if decorated.autotuner else []
    first = configs[0].all_kwargs() if configs else {}
    unset = [p for p in decorated.jit.params if p.name not in first]
    return Guess(
        name,
        place,
        {p.name: p.annotation_type or uses.type_of(p.name) for p in unset if not (p.is_constexpr or p.has_default)},
        {
            p.name: uses.value_of(p.name)
            for p in unset
            if p.is_constexpr and (not p.has_default or p.name in decorated.heuristics)
        },
        {name: encode(value) for name, value in first.items() if name in decorated.jit.arg_names},
    )
