"""The walk behind a kernel's identity. It fails closed: what it cannot encode in full, it lists as a gap."""

import builtins
import dataclasses
import dis
import enum
import functools
import inspect
import itertools
import os
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MappingProxyType, ModuleType, SimpleNamespace
from typing import Any

import triton
import triton.language as tl
from triton.runtime.jit import JITCallable

from build_farm.toolchains.common.syntax import Read, Syntax
from build_farm.toolchains.triton.identity.version_1 import WalkV1, is_library, scope_of, state_of

# Their functions depend on their arguments alone. Triton's depend on its version and its settings too.
_PURE_MODULES = frozenset(
    {"triton", "builtins", "abc", "bisect", "cmath", "collections", "copy", "dataclasses", "enum", "fractions"}
    | {"functools", "heapq", "itertools", "math", "numbers", "operator", "re", "string", "struct", "types", "typing"}
)
# With these, code reaches what it does not name.
_REFLECTIVE_BUILTINS = frozenset({"globals", "eval", "exec", "open", "input", "id", "hash", "dir", "__import__"})
_REFLECTIVE_ATTRIBUTES = frozenset(
    {"__globals__", "__closure__", "__code__", "__doc__", "__file__", "__module__", "__subclasses__", "__builtins__"}
    | {"__annotations__", "__dataclass_fields__"}
)
# What Python, `dataclass`, `namedtuple` and `Enum` add to a class. It differs between Python versions.
_CLASS_INTERNALS = frozenset(
    {"__module__", "__doc__", "__dict__", "__weakref__", "__qualname__", "__firstlineno__", "__static_attributes__"}
    | {"__slots__", "__match_args__", "__orig_bases__", "__parameters__", "__type_params__", "__abstractmethods__"}
    | {"__hash__", "__classcell__", "__classdictcell__", "__slotnames__", "_abc_impl", "_is_protocol", "_make"}
    | {"_replace", "__replace__", "_asdict", "__getnewargs__", "__setstate__", "__getstate__"}
)
_GENERATED_METHODS = frozenset(
    f"__{name}__" for name in ("new", "init", "repr", "eq", "lt", "le", "gt", "ge", "setattr", "delattr")
)
_TRITON = os.path.dirname(triton.__file__)


class Walk(WalkV1):
    """Adds what version 1 skipped."""

    def __init__(self) -> None:
        super().__init__()
        self.gaps: set[str] = set()
        # Each reads the present items of something mutable that was encoded.
        self.containers: list[Callable[[], Iterable[Any]]] = []
        self._functions: list[Any] = []
        # Every attribute name and string in the code that was walked.
        self._names: set[str] = set()

    def function_attributes(self) -> list[Any]:
        """Encode the attributes of the functions that were met, as far as some code may read them."""
        done: dict[tuple[int, str], Any] = {}
        while pending := [
            (at, name)
            for at, function in enumerate(self._functions)
            for name in sorted(self._names.intersection(vars(function)))
            if (at, name) not in done and not (isinstance(function, JITCallable) and name in _jit_attributes())
        ]:
            for at, name in pending:
                attributes = vars(self._functions[at])
                self._watch(attributes, name, attributes[name])
                done[at, name] = self.encode(attributes[name])
        return [[*key, value] for key, value in done.items()]

    def encode(self, value: Any) -> Any:
        if isinstance(value, tl.constexpr):
            self._watch(vars(value), "value", value.value)
        return super().encode(value)

    def _fresh(self) -> "Walk":
        walk = Walk()
        walk.gaps, walk.containers = self.gaps, self.containers
        walk.variables, walk._names = self.variables, self._names
        return walk

    def _is_named_only(self, definition: Any) -> bool:
        if isinstance(definition, JITCallable):
            return bool(definition.fn.__code__.co_filename.startswith(_TRITON))
        return is_library(definition.__module__)

    def _definition(self, value: Any) -> Any:
        module = value.__name__ if isinstance(value, ModuleType) else value.__module__
        module = value.__globals__.get("__name__") if isinstance(value, FunctionType) else module
        if isinstance(value, JITCallable) or not is_library(module):
            return super()._definition(value)
        self._check_pure(module, value)
        # A library's closure, such as `singledispatch` makes, holds users' values.
        name = value.__code__.co_qualname if isinstance(value, FunctionType) else ""
        if "<locals>" in name and not str(module).startswith("triton"):
            self.gaps.add(f"calls a function made by `{module}.{name.partition('.')[0]}`")
        return super()._definition(value)

    def _check_pure(self, module: object, value: Any) -> None:
        if str(module).partition(".")[0].lstrip("_") not in _PURE_MODULES or value is triton.knobs:
            name = value.__name__ if isinstance(value, ModuleType) else f"{module}.{getattr(value, '__name__', '')}"
            self.gaps.add(f"uses `{name}`")

    def _jit(self, jit: Any) -> Any:
        # `repr=` only names the symbol, and it often looks the function up by reflection.
        if (naming := getattr(jit, "_repr", None)) and id(naming) not in self._definitions:
            self._definitions[id(naming)] = (len(self._definitions), naming)
            name = WalkV1().encode(naming)
        else:
            name = None
        self._functions.append(jit)
        return [name, super()._jit(jit)]

    def _function(self, function: FunctionType, syntax: Syntax | None, *, jit: bool) -> Any:
        encoded = super()._function(function, syntax, jit=jit)
        scope, code = scope_of(function), _read(function.__code__)
        self._names |= code.names
        self._functions.append(function)
        self.containers += [functools.partial(_cell_contents, cell) for cell in function.__closure__ or () if not jit]
        self.gaps.update(f"reads `{name}`" for name in code.names & _REFLECTIVE_ATTRIBUTES)
        self.gaps.update(f"imports `{name}` in more than one way" for name in code.reimported)
        for module, _ in syntax.imports.values() if syntax else ():
            if is_library(module):
                self._check_pure(module, ModuleType(module))
        # The syntax cannot tell whether a name that the function also assigns is its own; the bytecode can.
        covered = {read.chain[0] for read in syntax.reads if not read.shadowed} if syntax else set()
        outer = code.globals
        if syntax and jit:  # Triton scopes as the syntax says, and by default reads only some kinds of global.
            outer = frozenset(read.chain[0] for read in syntax.reads)
            covered |= set() if triton.knobs.compilation.allow_non_constexpr_globals else outer
        others = []
        for name in sorted(outer if jit else outer.union(function.__code__.co_freevars)):
            if name not in scope and name in _REFLECTIVE_BUILTINS:
                self.gaps.add(f"calls `{name}()`")
            elif name not in scope and not isinstance(
                added := getattr(builtins, name, None), type | BuiltinFunctionType
            ):
                others += [[name, self.encode(added)]] if added is not None else []
            elif name in scope and name not in covered:
                self._watch(function.__globals__, name, scope[name])
                others.append([name, self.encode(scope[name])])
        return [function.__name__, encoded, others]

    def _follow(self, value: Any, read: Read) -> Any:
        # A member of an impure module may be anything, such as `sys.argv` or `os.sep`. Dtypes are safe.
        member = super()._follow(value, read)
        if not isinstance(value, ModuleType) or not is_library(value.__name__):
            return member
        is_pure = value.__name__.partition(".")[0] in _PURE_MODULES and "knobs" not in read.chain
        if not (is_pure or type(member).__name__ == "dtype" or isinstance(member, JITCallable)):
            self.gaps.add(f"uses `{'.'.join(read.chain[:2])}`")
            return None
        return member

    def _module(self, module: ModuleType) -> Any:
        if not str(getattr(module, "__file__", None) or ".py").endswith(".py"):
            self.gaps.add(f"uses the compiled module `{module.__name__}`")
        self.containers.append(vars(module).values)
        return [super()._module(module), self.encode(vars(module).get("__getattr__"))]

    def _class(self, cls: type) -> Any:
        if str(getattr(sys.modules.get(cls.__module__), "__file__", "")).endswith(".so"):
            self.gaps.add(f"uses the compiled class `{cls.__qualname__}`")
        self.containers.append(vars(cls).values)
        is_generated = dataclasses.is_dataclass(cls) or issubclass(cls, tuple)
        members = []
        for name, member in sorted(vars(cls).items()):
            if name in _CLASS_INTERNALS or name.startswith(("__annotat", "__dataclass_")):
                continue
            if issubclass(cls, enum.Enum) and (name in cls.__members__ or _is_enum_internal(name, member)):
                continue
            if not _is_field(member) and not _is_made_by_library(member, is_generated and name in _GENERATED_METHODS):
                members.append([name, self.encode(member)])
        fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        defaults = [
            [_given(field.default), _given(field.default_factory), field.init, field.compare] for field in fields
        ]
        values = (
            [[name, member.value] for name, member in getattr(cls, "__members__", {}).items()]
            if issubclass(cls, enum.Enum)
            else []
        )
        annotations = [
            [name, kind if isinstance(kind, type | str | tl.dtype) else None]
            for name, kind in inspect.get_annotations(cls).items()
        ]
        described = self.encode((type(cls), cls.__bases__, *map(tuple, (*annotations, *defaults, *values))))
        return ["class", cls.__name__, members, described]

    def _data(self, value: Any) -> Any:
        if value is os.environ or isinstance(value, os.PathLike):
            self.gaps.add("reads the environment" if value is os.environ else "uses a file's path")
            return None
        if isinstance(value, dict | MappingProxyType):
            self.containers += [value.keys, value.values]
        elif isinstance(value, list | set | deque):
            self.containers.append(value.__iter__)
        elif not isinstance(value, tuple | frozenset | str | bytes) and isinstance(value, Mapping | Sequence | Set):
            self.gaps.add(f"uses a `{type(value).__name__}`")
        if isinstance(value, property | functools.cached_property | staticmethod | classmethod):
            parts = ("fget", "func", "__func__")
            return [type(value).__name__, *(self.encode(getattr(value, name, None)) for name in parts)]
        module = type(value).__module__
        if module.partition(".")[0] in ("torch", "numpy") and (
            type(value).__name__.endswith(("dtype", "DType")) or hasattr(value, "tolist")
        ):
            return WalkV1().encode(value)
        extra: list[Any] = [value.default_factory] if isinstance(value, defaultdict) else []
        if isinstance(value, SimpleNamespace) or not is_library(module):
            extra.append(self._instance_state(value))
        return [super()._data(value), self.encode(tuple(extra)) if extra else None]

    def _instance_state(self, value: Any) -> tuple[Any, ...]:
        """Watch the attributes of a user's object, and return those that version 1 leaves out."""
        attributes = getattr(value, "__dict__", {})
        slots = [name for name in state_of(value) if name not in attributes]
        self.containers += [attributes.values, lambda: [getattr(value, name, None) for name in slots]]
        for name in attributes.keys() - state_of(value).keys():
            # Whether a `cached_property` has been computed yet must not count, but it may also have been assigned.
            self.gaps.add(f"reads the cached `{type(value).__name__}.{name}`")
        if not isinstance(value, enum.Enum | int | float | str | bytes | Mapping | Set | Sequence | functools.partial):
            return ()
        return tuple(sorted((name, item) for name, item in state_of(value).items() if not _is_sunder(name)))

    def _library_object(self, value: Any) -> Any:
        if isinstance(value, BuiltinFunctionType):
            if value.__module__ is not None:
                self._check_pure(value.__module__, value)
            if value.__name__ in _REFLECTIVE_BUILTINS:
                self.gaps.add(f"calls `{value.__name__}()`")
        elif not hasattr(value, "__wrapped__") and ("<" in (text := repr(value)) or len(text) > 200):
            self.gaps.add(f"uses a `{type(value).__qualname__}`")
            return None
        return super()._library_object(value)


@dataclasses.dataclass(frozen=True)
class _Code:
    """What a function's bytecode, and that of the functions inside it, refers to."""

    globals: frozenset[str]
    names: frozenset[str]
    reimported: frozenset[str]


@functools.lru_cache(maxsize=4096)
def _read(code: CodeType) -> _Code:
    instructions = [instruction for part in _with_inner(code) for instruction in dis.get_instructions(part)]
    loads = {item.argval for item in instructions if item.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    names = {name for part in _with_inner(code) for name in (*part.co_names, *part.co_consts) if isinstance(name, str)}
    pairs = itertools.pairwise(instructions)
    imported = Counter(b.argval for a, b in pairs if a.opname.startswith("IMPORT_") and b.opname.startswith("STORE_"))
    return _Code(frozenset(loads), frozenset(names), frozenset(name for name, count in imported.items() if count > 1))


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


@functools.cache
def _jit_attributes() -> frozenset[str]:
    """The attributes that Triton itself gives a @jit function, when it is made or launched."""
    codes = (getattr(member, "__code__", None) for cls in triton.JITFunction.__mro__ for member in vars(cls).values())
    instructions = (instruction for code in codes if code for instruction in dis.get_instructions(code))
    return frozenset(item.argval for item in instructions if item.opname == "STORE_ATTR")


def _cell_contents(cell: CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def _given(default: object) -> object:
    return ("missing",) if default is dataclasses.MISSING else default


def _is_sunder(name: str) -> bool:
    return name.startswith("_") and name.endswith("_")


def _is_enum_internal(name: str, member: object) -> bool:
    return _is_sunder(name) and not isinstance(getattr(member, "__func__", member), FunctionType)


def _is_field(member: object) -> bool:
    """A slot, or a named tuple's field. Its value belongs to the instance."""
    return (
        inspect.ismemberdescriptor(member)
        or inspect.isgetsetdescriptor(member)
        or type(member).__name__ == "_tuplegetter"
    )


def _is_made_by_library(member: object, may_be_generated: bool) -> bool:
    """A method that `dataclass`, `namedtuple`, `Enum` or Triton's `aggregate` has added."""
    function = inspect.unwrap(getattr(member, "__func__", member))  # type: ignore[arg-type]
    if not isinstance(function, FunctionType):
        return False
    module = str(function.__globals__.get("__name__"))
    is_added = module in ("enum", "collections", "dataclasses", "typing", "functools") or module.startswith("triton.")
    return (is_added and (_is_sunder(function.__name__) or "<locals>" in function.__code__.co_qualname)) or (
        may_be_generated and function.__code__.co_filename.startswith("<")
    )
