"""Stand-ins for native modules and ops that cannot load with no GPU, and errors that say how to declare them."""

import functools
import importlib.machinery
import json
import sys
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any, NoReturn

from build_farm._patch import patch, private
from build_farm.trace.branches import BRANCHES

# The extension modules that have failed to load, in order.
_unloaded: dict[str, None] = {}


def remedy_in(error: BaseException) -> str | None:
    """How to declare the native module or op whose absence raised this error, if one did."""
    remedy: str | None = getattr(error, "native_op_remedy", None)
    if not remedy and type(error) is ImportError and _unloaded:  # The library caught the first error.
        return f"these did not load, and may need declaring: `native_ops: [{', '.join(_unloaded)}]`"
    return remedy


def _add_remedy(error: Any, name: str) -> None:
    remedy = f"If it needs a GPU to load, declare it: `native_ops: [{name}]` in a manifest, or `--native-op {name}`"
    error.native_op_remedy, error.msg = remedy, f"{error}. {remedy}"
    error.args = (error.msg,)


class _Torch:
    """Modules are imported before torch is, and it is only then that there are tensors to write to."""

    overwrite: Callable[[Any], None] = staticmethod(lambda arguments: None)


class _Member:
    """A name in a declared module, or an op that is declared by name alone. A call may write into any argument."""

    def __init__(self, name: str) -> None:
        self.__qualname__, self.__name__ = name, name.rpartition(".")[2]

    def __getattr__(self, name: str) -> "_Member":
        if name.startswith("__"):
            raise AttributeError(name)
        return _Member(f"{self.__qualname__}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> "_Result":
        _Torch.overwrite([*args, *kwargs.values()])
        return _Result(self.__qualname__)


class _Result(_Member):
    """What a member returns. It may be a module that was built on demand, but it is no tensor or number."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        name, remedy = self.__qualname__, "replace that function in a `setup` module"
        if "::" in name:
            remedy = f"declare what it returns, as in `{name} = true`, or its schema"
        BRANCHES.refuse(f"uses the result of `{name}`, which is a stand-in for native code", remedy)

    __bool__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __index__ = __float__ = __getitem__ = __len__ = _refuse
    __hash__ = object.__hash__
    data_ptr = dtype = shape = property(_refuse)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        values = [*args, *(kwargs or {}).values()]
        next((value for value in values if isinstance(value, cls)), cls("a native function"))._refuse()


def stand_in_for(module: str) -> Any:
    """An object that has any name as a function, whose result may not be used."""
    return _Member(module)


class _StandInModules:
    def __init__(self, names: Collection[str]) -> None:
        self._prefixes = tuple(f"{name}." for name in names)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if not f"{name}.".startswith(self._prefixes):
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _Member(module.__name__).__getattr__


def replace_modules(declared: Collection[str]) -> None:
    def create_module(loader: Any, spec: Any) -> Any:
        try:
            return original(loader, spec)
        except ImportError as error:
            # Libraries catch this, and choose other kernels.
            BRANCHES.warn(f"imports `{spec.name}`, which does not load here and is not declared as a native op")
            _unloaded[spec.name] = None
            _add_remedy(error, spec.name)
            raise

    sys.meta_path.insert(0, _StandInModules({name for name in declared if "::" not in name}))
    original = patch(importlib.machinery.ExtensionFileLoader, "create_module", create_module)


def define_ops(declared: Collection[str], torch: Any, overwrite: Callable[[Any], None]) -> None:
    """`overwrite` takes the arguments whose values an op may have changed."""

    def find(namespace: Any, name: str) -> Any:
        try:
            return original(namespace, name)
        except AttributeError as error:
            if (qualified := f"{namespace.name}::{name}") in answers:
                return functools.partial(answer, answers[qualified])
            if qualified in declared:
                return _Member(qualified)
            _add_remedy(error, qualified)
            raise

    def answer(text: str, /, *args: Any, **kwargs: Any) -> Any:
        overwrite(values := [*args, *kwargs.values()])
        return torch.empty_like(values[0], device="cuda") if text == "empty_like" else json.loads(text)

    _Torch.overwrite = overwrite
    constant = (text.partition("=") for text in declared if "(" not in text)
    answers = {name.strip(): value.strip() for name, _, value in constant if value}
    original = patch(private(torch, "_ops._OpNamespace"), "__getattr__", find)
    for name, bracket, schema in (text.partition("(") for text in declared):
        if bracket:
            torch.library.define(name, bracket + schema)
            if schema.replace(" ", "").endswith("->()"):
                torch.library.impl(
                    name, "CompositeExplicitAutograd", lambda *args, **kw: overwrite([*args, *kw.values()])
                )
