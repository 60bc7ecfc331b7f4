"""The walk behind the identities of format 1. Stored releases depend on its output, so that must never change."""

import dataclasses
import enum
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Mapping, Sequence, Set
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import triton.language as tl
from triton.runtime.jit import BoundConstexprFunction, JITCallable

from build_farm.model.encoding import canonical
from build_farm.toolchains.common.syntax import Read, Syntax, syntax_of_function, syntax_of_source

# The toolchain's version covers Triton's own code; the others' code does not change what a kernel means.
_LIBRARIES = frozenset({"triton", "torch", "numpy", *sys.stdlib_module_names})
_DECORATOR_ARGUMENTS = ("debug", "noinline", "version", "_repr")
_ABSENT = object()


def is_library(module: object) -> bool:
    top = module.partition(".")[0] if isinstance(module, str) else ""
    if top not in _LIBRARIES:
        return False
    if top in ("triton", "torch", "numpy"):
        return True
    # Users have modules called `select`, `types` or `test`, too.
    file = getattr(sys.modules.get(top), "__file__", None)
    return not file or file.startswith(os.path.dirname(os.__file__))


def library_name(value: Any) -> list[str]:
    """Only Triton's names are exact: other libraries move things between private modules."""
    module = str(getattr(value, "__module__", None) or "")
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", "")
    return ["library", module if module.startswith("triton") else module.partition(".")[0].lstrip("_"), name]


def may_be_global(value: object) -> bool:
    """Whether Triton lets a kernel read this from its globals."""
    is_triton = isinstance(value, tl.constexpr | tl.dtype | JITCallable | ModuleType)
    return (
        is_triton
        or (isinstance(value, type | tuple) and hasattr(value, "_fields"))
        or (isinstance(value, type | FunctionType) and hasattr(value, "__triton_builtin__"))
    )


class WalkV1:
    def __init__(self) -> None:
        self.symbols: list[str] = []
        self.variables: dict[tuple[int, str], tuple[dict[str, Any], str, object]] = {}
        # Definitions are numbered as they are met, which ends recursion. The values keep the ids in use.
        self._definitions: dict[int, tuple[int, object]] = {}
        self._open: list[int] = []

    def encode(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) in (float, complex, bytes, range, slice):
            return [type(value).__name__, repr(value)]
        if isinstance(value, tl.constexpr):
            return ["constexpr", self.encode(value.value)]
        if isinstance(value, tl.dtype):
            return ["dtype", str(value), getattr(value, "const", False)]
        if isinstance(value, MethodType | BoundConstexprFunction):
            return ["method", self.encode(value.__func__), self.encode(value.__self__)]
        if isinstance(value, JITCallable | FunctionType | type | ModuleType):
            return self._definition(value)
        if id(value) in self._open:
            return ["cycle", self._open.index(id(value))]
        self._open.append(id(value))
        encoded = self._data(value)
        self._open.pop()
        return encoded

    def _fresh(self) -> "WalkV1":
        """A walk for one item of a set, whose encoding must not depend on the items before it."""
        return WalkV1()

    def _definition(self, value: Any) -> Any:
        if isinstance(value, ModuleType) and is_library(value.__name__):
            return ["library", value.__name__]
        if isinstance(value, FunctionType) and is_library(value.__globals__.get("__name__")):
            # A library's wrapper, such as `tl.core.extern`'s, may hold a function of the user's.
            inner = getattr(value, "__wrapped__", None)
            return library_name(value) if inner is None else ["wrapper", self.encode(inner)]
        if isinstance(value, JITCallable | type) and self._is_named_only(value):
            return library_name(value)
        if id(value) in self._definitions:
            return ["again", self._definitions[id(value)][0]]
        self._definitions[id(value)] = (len(self._definitions), value)
        if isinstance(value, JITCallable):
            return self._jit(value)
        if isinstance(value, FunctionType):
            return self._function(value, syntax_of_function(value), jit=False)
        return self._class(value) if isinstance(value, type) else self._module(value)

    def _is_named_only(self, definition: Any) -> bool:
        return is_library(definition.__module__)

    def _jit(self, jit: Any) -> Any:
        self._watch(vars(jit), "_src", jit.src)
        if getattr(jit, "noinline", False):
            self.symbols.append(f"{jit.__module__}.{jit.__qualname__}")
        parameters = [
            [parameter.annotation, parameter.do_not_specialize, parameter.do_not_specialize_on_alignment]
            for parameter in getattr(jit, "params", ())
        ]
        return [
            "gluon" if parameters and jit.is_gluon() else "jit",
            jit.fn.__qualname__.rpartition(".")[2],
            parameters,
            [self.encode(getattr(jit, name, None) or None) for name in _DECORATOR_ARGUMENTS],
            self._function(jit.fn, syntax_of_source(jit.src), jit=True),
        ]

    def _function(self, function: FunctionType, syntax: Syntax | None, *, jit: bool) -> Any:
        defaults = [self.encode(function.__defaults__), self.encode(function.__kwdefaults__)]
        scope = scope_of(function)
        if syntax is None:
            names = [name for name in (*function.__code__.co_names, *function.__code__.co_freevars) if name in scope]
            return [_bytecode(function.__code__), defaults, [self.encode(scope[name]) for name in names]]
        reads = []
        for read in syntax.reads:
            name = read.chain[0]
            value = _imported(function, name, *syntax.imports[name]) if name in syntax.imports else _ABSENT
            value = scope.get(name, _ABSENT) if value is _ABSENT else value
            if value is not _ABSENT and (not read.shadowed or (jit and may_be_global(value))):
                self._watch(function.__globals__, name, value)
                reads.append([read.chain, self.encode(self._follow(value, read))])
        return [syntax.digest, defaults, reads]

    def _follow(self, value: Any, read: Read) -> Any:
        """`consts.SCALE` depends on that one member of the module, and on nothing else in it."""
        for attribute in read.chain[1:]:
            if not isinstance(value, ModuleType):
                break
            module, value = value, getattr(value, attribute, None)
            if not is_library(module.__name__):
                self._watch(vars(module), attribute, value)
        return value

    def _watch(self, namespace: dict[str, Any], name: str, value: object) -> None:
        if namespace.get(name) is value and not isinstance(value, ModuleType):
            self.variables[id(namespace), name] = namespace, name, value

    def _module(self, module: ModuleType) -> Any:
        """A module that is used whole, as in `getattr(consts, NAME)`: any of its members may be read."""
        members = sorted(vars(module).items())
        return ["module", [[name, self.encode(value)] for name, value in members if not name.startswith("__")]]

    def _class(self, cls: type) -> Any:
        members = []
        for name, member in sorted(vars(cls).items()):
            member = getattr(member, "__func__", None) or getattr(member, "fget", None) or member
            if isinstance(member, FunctionType):
                # What `dataclass`, `namedtuple` and `Enum` generate differs between Python versions.
                inner = inspect.unwrap(member)
                written = isinstance(inner, FunctionType) and not inner.__code__.co_filename.startswith("<")
                keep = written and not is_library(inner.__globals__.get("__name__"))
                keep = keep and not name.startswith("__annotate")
            elif name.startswith("_") and name.endswith("_"):
                keep = name == "__aggregate_defaults__" or isinstance(member, JITCallable)
            else:
                keep = name != "_abc_impl" and not inspect.isdatadescriptor(member)
            if keep and not isinstance(member, enum.Enum):
                members.append([name, self.encode(member)])
        values = list(cls.__members__.items()) if issubclass(cls, enum.Enum) else []
        return [
            "class",
            cls.__name__,
            [self.encode(base) for base in cls.__bases__],
            [[name, self.encode(kind)] for name, kind in inspect.get_annotations(cls).items()],
            members,
            [[name, self.encode(member.value)] for name, member in values],
        ]

    def _data(self, value: Any) -> Any:
        kind = self.encode(type(value))
        if isinstance(value, enum.Enum):
            return [kind, value.name, self.encode(value.value)]
        if isinstance(value, functools.partial):
            return [kind, self.encode((value.func, value.args, value.keywords))]
        if value is os.environ or isinstance(value, os.PathLike):
            return kind  # They differ between machines. The manifest's `env` is in the build key.
        if isinstance(value, int | float | str | bytes):
            base = next(base for base in (int, float, str, bytes) if isinstance(value, base))
            return [kind, base.__repr__(value)]
        if isinstance(value, Mapping):
            return [kind, [[self.encode(key), self.encode(item)] for key, item in value.items()]]
        if isinstance(value, Set):
            return [kind, sorted(canonical(self._fresh().encode(item)) for item in value)]
        if isinstance(value, Sequence):
            return [kind, [self.encode(item) for item in value]]
        module = type(value).__module__
        if not is_library(module) or module.startswith("triton") or isinstance(value, SimpleNamespace):
            return [kind, [[name, self.encode(item)] for name, item in sorted(state_of(value).items())]]
        return [kind, self._library_object(value)]

    def _library_object(self, value: Any) -> Any:
        if hasattr(value, "__wrapped__"):
            return self.encode(value.__wrapped__)
        if isinstance(value, BuiltinFunctionType):
            owner = value.__self__
            return [library_name(value), None if isinstance(owner, ModuleType) else self.encode(owner)]
        if hasattr(value, "tolist"):
            return [str(getattr(value, "dtype", "")), self.encode(value.tolist())]
        text = repr(value)
        # An address, a logger's level or a file's name says nothing about a kernel.
        return None if text.startswith("<") else text


def state_of(value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("triton"):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    state = dict(getattr(value, "__dict__", {}))
    for cls in type(value).__mro__:
        for name, member in vars(cls).items():
            if inspect.ismemberdescriptor(member) and hasattr(value, name):
                state[name] = getattr(value, name)
            elif isinstance(member, functools.cached_property):
                state.pop(name, None)
    return state


def scope_of(function: FunctionType) -> Mapping[str, Any]:
    closure = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            closure[name] = cell.cell_contents
        except ValueError:
            continue  # Not assigned yet.
    return function.__globals__ | closure if closure else function.__globals__


def _imported(function: FunctionType, name: str, module: str, attribute: str) -> Any:
    """What an import statement inside `function` binds to `name`."""
    if is_library(module):
        return None
    try:
        imported = importlib.import_module(module, function.__globals__.get("__package__"))
        if not attribute:
            return sys.modules[name] if module.startswith(f"{name}.") else imported
        if hasattr(imported, attribute):
            return getattr(imported, attribute)
        return importlib.import_module(f"{imported.__name__}.{attribute}")
    except ImportError:
        return None


def _bytecode(code: CodeType) -> Any:
    """The last resort. It differs between Python versions, which costs a rebuild but is never stale."""
    constants = [_bytecode(item) if isinstance(item, CodeType) else repr(item) for item in code.co_consts]
    return [code.co_code.hex(), code.co_names, constants]
