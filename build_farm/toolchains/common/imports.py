"""Importing what a manifest names: `package.module:name` or `folder/file.py:name`."""

import importlib
import importlib.machinery
import importlib.util
import os
import pkgutil
import sys
import sysconfig
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from build_farm.model.errors import NotImportableError, did_you_mean
from build_farm.model.recording import SOURCES_FOLDER
from build_farm.toolchains.registry import TOOLCHAINS


class _SourceLoader(importlib.machinery.SourceFileLoader):
    """Ignores .pyc files, which miss an edit of the same length within the same second."""

    def get_code(self, fullname: str) -> CodeType:
        # A device assertion puts the file's name into the code object, and torch.compile's kernels have them.
        folder, file = os.path.split(self.path)
        name = f"{SOURCES_FOLDER}/{file}" if os.path.basename(folder) == SOURCES_FOLDER else self.path
        return self.source_to_code(self.get_data(self.path), name)


def use_sources(folder: str, python_path: Sequence[str]) -> None:
    """Make this process import as a manifest in `folder` asks."""
    installed = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
    machinery = importlib.machinery
    finder = machinery.FileFinder.path_hook(
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_SourceLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )

    def hook(path: str) -> Any:
        if path.startswith(installed) or "-packages" in path:
            raise ImportError("an installed package does not change under its .pyc files")
        return finder(path)

    os.chdir(folder)
    sys.dont_write_bytecode = True
    sys.path[:] = [*python_path, *sys.path, folder]
    sys.path_hooks.insert(0, hook)
    sys.path_importer_cache.clear()


def import_module(place: str) -> ModuleType:
    try:
        return _import_file(place) if place.endswith(".py") else importlib.import_module(place)
    except BaseException as error:  # A module may also call sys.exit().
        traceback.print_exc()
        failure = error if isinstance(error, NotImportableError) else _explain(place, error)
        failure.module, failure.log = place, traceback.format_exc()
        raise failure from None


def import_object(name: str) -> Any:
    place, _, attributes = name.rpartition(":")
    value: Any = import_module(place)
    for attribute in attributes.split("."):
        if not hasattr(value, attribute):
            remedy = did_you_mean(attribute, (name for name in dir(value) if not name.startswith("__")))
            raise NotImportableError(f"`{place}` has no `{attributes}`", remedy, "not-found")
        value = getattr(value, attribute)
    return value


def module_name(name: str) -> str:
    """Return the name under which another process imports a module. Only the main one has two."""
    if name not in ("__main__", "__mp_main__"):
        return name
    module = sys.modules.get(name)
    file = getattr(module, "__file__", None) or name
    return getattr(getattr(module, "__spec__", None), "name", None) or os.path.basename(file).removesuffix(".py")


def _import_file(name: str) -> ModuleType:
    path = Path(os.path.abspath(name))
    if not path.is_file():
        nearby = (os.path.join(os.path.dirname(name), file.name) for file in path.parent.glob("*.py"))
        remedy = did_you_mean(name, nearby, "give a path relative to the manifest")
        raise NotImportableError(f"there is no file `{name}`", remedy, "not-found")
    # Import it under the name that Python would give it, so that relative imports work and it loads once.
    parts, root = [] if path.stem == "__init__" else [path.stem], path.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        parts, root = [root.name, *parts], root.parent
    if str(root) not in sys.path:
        sys.path.append(str(root))
    module = ".".join(parts)
    if all(part.isidentifier() for part in parts) and _origin(module) == str(path):
        return importlib.import_module(module)

    # Its name is taken, or is not an identifier.
    module = "".join(c if c.isalnum() else "_" for c in os.path.relpath(path).removesuffix(".py")) + "_file"
    if module not in sys.modules:
        loader = _SourceLoader(module, str(path))
        spec = importlib.util.spec_from_file_location(module, path, loader=loader)
        assert spec is not None
        sys.modules[module] = importlib.util.module_from_spec(spec)
        try:
            loader.exec_module(sys.modules[module])
        except BaseException:
            del sys.modules[module]
            raise
    return sys.modules[module]


def _origin(module: str) -> str | None:
    try:
        spec = importlib.util.find_spec(module)
    except (ModuleNotFoundError, ValueError):
        return None
    return spec.origin if spec else None


def _explain(place: str, error: BaseException) -> NotImportableError:
    from build_farm.trace.branches import TraceError  # Not at the top, since every served program imports this module.
    from build_farm.trace.gpu import native_ops

    cause = f"importing `{place}` failed: {type(error).__name__}: {error}"
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename not in (__file__, importlib.__file__, native_ops.__file__)
        and not frame.filename.startswith("<")
    ]
    if frames:
        cause += f" (at {frames[-1].filename}:{frames[-1].lineno})"
    if isinstance(error, TraceError):
        return NotImportableError(f"importing `{place}` failed: {error}", error.remedy)
    if remedy := native_ops.remedy_in(error):
        return NotImportableError(cause.replace(f". {remedy}", ""), remedy)
    if not (isinstance(error, ModuleNotFoundError) and error.name):
        return NotImportableError(cause, "fix the module; workers see no GPU, and only the variables in `env`")
    if error.name == "torch" or error.name in TOOLCHAINS:
        return NotImportableError(cause, f"install build-farm[{error.name}]", "not-found")
    parent = error.name.rpartition(".")[0]
    search = getattr(sys.modules.get(parent), "__path__", []) if parent else None
    nearby = (module.name for module in pkgutil.iter_modules(search, f"{parent}." if parent else ""))
    remedy = "install it, or add its folder to `python_path`"
    hint = did_you_mean(error.name, nearby, remedy)
    return NotImportableError(cause, hint if hint == remedy else f"{hint} If not, {remedy}", "not-found")
