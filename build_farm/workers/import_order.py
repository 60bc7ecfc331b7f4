"""The imports that set a template up, as a list of steps. Entries whose lists start alike share those steps.

A module's leading `import` statements run before any of its own code, so running them first changes nothing. That
lets 40 entries over one library import it, and torch, once, although none of them sees another's modules.
"""

import ast
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder

from build_farm.workers.machine import module_path
from build_farm.workers.protocol import Site

_DEPTH = 2


def import_steps(site: Site, *, hoisted: bool) -> tuple[str, ...]:
    """`hoisted` adds the leading imports of the site's module."""
    path = [*site.python_path, *module_path(), site.folder]
    leading = _leading_imports(site.module, site.folder, path, _DEPTH) if hoisted and site.module else ()
    tracing = ("torch", "build_farm.trace.host_calls") if site.traces else ()
    return tuple(dict.fromkeys(filter(None, (*site.setup, *tracing, *leading, site.module))))


def _leading_imports(module: str, folder: str, path: Sequence[str], depth: int) -> Iterator[str]:
    is_file = module.endswith(".py")
    parts = [] if is_file else module.split(".")
    yield from (".".join(parts[:count]) for count in range(1, len(parts)))
    file = os.path.join(folder, module) if is_file else _source_file(parts, path)
    if not depth or not file or file.endswith("__init__.py"):
        return
    for name in _imported_first(file, ".".join(parts[:-1])):
        top = name.partition(".")[0]
        if top not in sys.stdlib_module_names:
            if PathFinder.find_spec(top, path) is None:
                return
            yield from (*_leading_imports(name, folder, path, depth - 1), name)


def _source_file(parts: Sequence[str], path: Sequence[str]) -> str | None:
    stems = (os.path.join(folder, *parts) for folder in path)
    return next(filter(os.path.isfile, (stem + end for stem in stems for end in ("/__init__.py", ".py"))), None)


def _imported_first(file: str, package: str) -> Iterator[str]:
    try:
        with open(file, "rb") as source:
            statements = ast.parse(source.read()).body
        for node in statements:
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
                return
    except (OSError, SyntaxError, ValueError, ImportError):
        return  # The import itself reports it.
