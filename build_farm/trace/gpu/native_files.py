"""Native code that a library builds for itself. On the virtual GPU it is loaded where it can be, and never called."""

import ctypes
import importlib.machinery
import os
from collections.abc import Callable
from pathlib import Path
from types import BuiltinFunctionType, ModuleType
from typing import Any

from build_farm._patch import patch
from build_farm.trace.gpu.native_ops import stand_in_for


def stand_in_under(root: Path, used: Callable[[], None] = lambda: None) -> None:
    """Replace the functions of each extension module or ctypes library under `root`. Each use calls `used`.

    A module's types and constants stay real, since libraries read them at import.
    """
    loader, unloaded = importlib.machinery.ExtensionFileLoader, set[str]()

    def is_ours(path: Any) -> bool:
        return bool(path) and os.path.isfile(path) and Path(os.fsdecode(path)).absolute().is_relative_to(root)

    def function(name: str, documentation: str | None, result: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            used()
            value = result(*args, **kwargs)
            # pybind11 starts a function's documentation with its signature.
            return None if (documentation or "").partition("\n")[0].endswith("-> None") else value

        call.__name__, call.__doc__ = name, documentation
        return call

    def create_module(self: Any, spec: Any) -> Any:
        if not is_ours(spec.origin):
            return create(self, spec)
        used()
        try:
            return create(self, spec)
        except ImportError:  # It links a GPU's libraries, which this machine need not have.
            unloaded.add(spec.origin)
            return ModuleType(spec.name)

    def exec_module(self: Any, module: ModuleType) -> None:
        def missing(name: str) -> Any:
            return function(name, None, getattr(members, name))

        members = stand_in_for(module.__name__)
        if self.path in unloaded:
            vars(module)["__getattr__"] = missing
            return
        execute(self, module)
        for name, value in list(vars(module).items()) if is_ours(self.path) else ():
            if isinstance(value, BuiltinFunctionType):
                setattr(module, name, function(name, value.__doc__, getattr(members, name)))

    def open_library(self: Any, name: Any, *args: Any, **kwargs: Any) -> None:
        if not is_ours(name):
            return initialize(self, name, *args, **kwargs)
        used()
        try:
            initialize(self, name)  # Not lazily, or a missing symbol would end the process.
        except OSError:
            initialize(self, None)
        # ctypes makes each function from this. Zero means success in C.
        self._FuncPtr = lambda spec: function(str(spec[0]), None, lambda *args: 0)
        return None

    create, execute = patch(loader, "create_module", create_module), patch(loader, "exec_module", exec_module)
    initialize: Callable[..., None] = patch(ctypes.CDLL, "__init__", open_library)
