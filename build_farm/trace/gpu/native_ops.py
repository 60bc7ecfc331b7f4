"""Stand-ins for native modules and ops that cannot load with no GPU, and errors that say how to declare them."""

import importlib.machinery
import sys
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any

from build_farm._patch import patch, private


def remedy_in(error: BaseException) -> str | None:
    """How to declare the native module or op whose absence raised this error, if one did."""
    remedy: str | None = getattr(error, "native_op_remedy", None)
    return remedy


def _add_remedy(error: Any, name: str) -> None:
    remedy = f"If it needs a GPU to load, declare it: `native_ops: [{name}]` in a manifest, or `--native-op {name}`"
    error.native_op_remedy, error.msg = remedy, f"{error}. {remedy}"
    error.args = (error.msg,)


class _EmptyModules:
    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        return importlib.machinery.ModuleSpec(name, self) if name in self._names else None  # type: ignore[arg-type]

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        """Leave it empty: its ops are declared one by one."""


def replace_modules(declared: Collection[str]) -> None:
    def create_module(loader: Any, spec: Any) -> Any:
        try:
            return original(loader, spec)
        except ImportError as error:
            _add_remedy(error, spec.name)
            raise

    sys.meta_path.insert(0, _EmptyModules({name for name in declared if "::" not in name}))
    original = patch(importlib.machinery.ExtensionFileLoader, "create_module", create_module)


class _NativeOp:
    """An op that is declared by its name alone: it may write into any argument, and returns nothing."""

    def __init__(self, name: str, overwrite: Callable[[Any], None]) -> None:
        self.__name__, self._overwrite = name, overwrite
        self.default = self

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._overwrite([*args, *kwargs.values()])


def define_ops(declared: Collection[str], torch: Any, overwrite: Callable[[Any], None]) -> None:
    """`overwrite` takes the arguments whose values an op may have changed."""

    def find(namespace: Any, name: str) -> Any:
        try:
            return original(namespace, name)
        except AttributeError as error:
            qualified = f"{namespace.name}::{name}"
            if qualified not in declared:
                _add_remedy(error, qualified)
                raise
        return _NativeOp(name, overwrite)

    original = patch(private(torch, "_ops._OpNamespace"), "__getattr__", find)
    for name, bracket, schema in (text.partition("(") for text in declared):
        if bracket:
            torch.library.define(name, bracket + schema)
            if schema.replace(" ", "").endswith("->()"):
                torch.library.impl(
                    name, "CompositeExplicitAutograd", lambda *args, **kw: overwrite([*args, *kw.values()])
                )
