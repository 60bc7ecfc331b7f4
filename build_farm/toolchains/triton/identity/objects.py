"""The part of identity version 2 that encodes classes and their instances."""

import abc
import array
import dataclasses
import enum
import functools
import inspect
import operator
import re
import struct
import typing
from collections import defaultdict, deque
from collections.abc import Iterable
from types import FunctionType, MappingProxyType, SimpleNamespace
from typing import Any

import triton.language as tl

from build_farm.model.encoding import canonical, digest_of
from build_farm.toolchains.triton.identity.libraries import is_from_library, is_native, is_pure, module_of
from build_farm.toolchains.triton.identity.version_1 import library_name
from build_farm.toolchains.triton.identity.watch import Watch

# What Python, `dataclass`, `namedtuple` and `copy` add to a class. It differs between Python versions, or comes late.
_CLASS_INTERNALS = frozenset(
    {"__module__", "__doc__", "__dict__", "__weakref__", "__qualname__", "__firstlineno__", "__static_attributes__"}
    | {"__slots__", "__orig_bases__", "__parameters__", "__type_params__", "__abstractmethods__", "__slotnames__"}
    | {"__annotations__", "__annotate_func__", "__annotations_cache__", "__classdictcell__", "_abc_impl"}
    | {"__dataclass_fields__", "__dataclass_params__", "_is_protocol", "__protocol_attrs__", "__mutable_keys__"}
    | {"__callable_proto_members_only__", "__non_callable_proto_members__", "__readonly_keys__"}
)
_ENUM_MEMBER_INTERNALS = frozenset({"_name_", "_value_", "_sort_order_", "_inverted_", "__objclass__"})
_CLASS_MAKERS = ("enum", "collections", "dataclasses", "typing", "functools")
_DATACLASS_OPTIONS = operator.attrgetter("init", "repr", "eq", "order", "unsafe_hash", "frozen")
_FIELD_OPTIONS = operator.attrgetter("name", "init", "repr", "hash", "compare", "_field_type.name")
# The attributes that hold all the state of these classes' instances.
_PARTS: dict[type, tuple[str, ...]] = {
    slice: ("start", "stop", "step"),
    range: ("start", "stop", "step"),
    complex: ("real", "imag"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    type(functools.cache(len)): ("__wrapped__",),
    enum.property: ("fget",),
    re.Pattern: ("pattern", "flags"),
    struct.Struct: ("format",),
}


class ObjectWalk(abc.ABC):
    def __init__(self) -> None:
        self.gaps: set[str] = set()
        self.watch = Watch()

    @abc.abstractmethod
    def encode(self, value: Any) -> Any:
        """Return plain data that differs if `value` could compile differently, or else note a gap."""

    @abc.abstractmethod
    def _branch(self) -> "ObjectWalk":
        """A walk that leaves this one's encoding as it is, though it adds to its gaps and its watch."""

    def _gap(self, what: str, *hidden: Any) -> Any:
        """Note a gap. `hidden` is left out of the digest, but still watched."""
        self.gaps.add(what)
        if hidden:
            self._branch().encode(hidden)
        return ["gap"]

    def _each(self, values: Iterable[Any]) -> list[Any]:
        return list(map(self.encode, list(values)))

    def _class(self, cls: type) -> Any:
        namespace = vars(cls)
        self.watch.items(lambda: [cls.__bases__, *(v for n, v in namespace.items() if n not in _CLASS_INTERNALS)])
        if is_native(cls) or any(inspect.ismethoddescriptor(m) and _owner(m) is cls for m in namespace.values()):
            return self._gap(f"uses the compiled class `{cls.__name__}`")
        if isinstance(cls, abc.ABCMeta) and getattr(abc, "_get_dump")(cls)[0]:  # noqa: B009
            self._gap(f"uses `{cls.__name__}`, which has registered subclasses")
        members = [item for item in sorted(namespace.items()) if _is_written(cls, *item)]
        # Only reflection tells other annotations apart, and that is a gap.
        annotations = [
            [name, self._annotation(kind) if type(kind) in (str, tl.dtype) or isinstance(kind, type) else None]
            for name, kind in inspect.get_annotations(cls).items()
        ]
        described = self._each([type(cls), cls.__bases__, *members, *_declared(cls)])
        return ["class", cls.__name__, annotations, described]

    def _annotation(self, kind: Any) -> Any:
        return library_name(kind) if isinstance(kind, type) and is_from_library(kind) else self.encode(kind)

    def _instance(self, value: Any) -> Any:
        cls = type(value)
        module = module_of(cls)
        if module.partition(".")[0] in ("torch", "numpy"):
            return self._numeric(value)
        if not is_from_library(cls):
            return [self.encode(cls), self._contents(value), self._attributes(value)]
        if not is_pure(module, cls.__name__):
            return self._gap("reads the environment" if module == "os" else f"uses a `{cls.__name__}`")
        if module in ("typing", "types") and typing.get_origin(value):
            return ["alias", self._each(typing.get_args(value))]
        if module == "typing" or (hasattr(cls, "__members__") and module.startswith("triton")):
            return repr(value)
        if module.startswith("triton") and dataclasses.is_dataclass(cls):
            return [library_name(cls), self._each(getattr(value, field.name) for field in dataclasses.fields(cls))]
        is_container = isinstance(value, dict | SimpleNamespace | functools.partial) or cls not in _PARTS
        return [library_name(cls), self._contents(value), self._attributes(value) if is_container else None]

    def _contents(self, value: Any) -> Any:
        """Encode the state that an object holds outside its attributes."""
        if isinstance(value, enum.Enum):
            return [value._name_, self.encode(value._value_)]
        if isinstance(value, defaultdict):
            self.watch.items(value.values, lambda: [value.default_factory])
            return self._gap("uses a `defaultdict`, which grows as it is read", value.default_factory, *value.values())
        if isinstance(value, dict | MappingProxyType):
            self.watch.items(value.keys, value.values)
            return self._each(value.items())
        if isinstance(value, list | deque | set):
            self.watch.items(value.__iter__)
        if isinstance(value, set | frozenset):
            return sorted(canonical(self._branch().encode(item)) for item in value)
        if isinstance(value, tuple | list | deque):
            return [self._each(value), value.maxlen if isinstance(value, deque) else None]
        if isinstance(value, bytearray | array.array):
            return [getattr(value, "typecode", None), self._buffer(value)]
        if isinstance(value, operator.itemgetter | operator.attrgetter | operator.methodcaller):
            return self.encode(value.__reduce__())
        for base in type(value).__mro__:
            if base in (int, float, str, bytes):
                return self.encode(getattr(base, "__getnewargs__")(value))  # noqa: B009
            if base in _PARTS:
                return self._each(getattr(value, name) for name in _PARTS[base])
            if is_native(base) and base not in (object, SimpleNamespace, typing.Generic):
                return self._gap(f"uses a `{type(value).__name__}`")
        return None

    def _attributes(self, value: Any) -> Any:
        members = [item for cls in type(value).__mro__ if not is_native(cls) for item in vars(cls).items()]
        slots = [(name, member) for name, member in members if inspect.ismemberdescriptor(member)]
        cached = {name for name, member in members if isinstance(member, functools.cached_property)}
        hidden = cached | (_ENUM_MEMBER_INTERNALS if isinstance(value, enum.Enum) else set())
        has_dict = bool(type(value).__dictoffset__)

        def state() -> dict[str, Any]:
            filled = {name: _slot(member, value) for name, member in slots} if slots else {}
            return vars(value) | filled if has_dict else filled

        def read() -> list[Any]:
            present = state()
            present.pop("_inverted_", None)  # A flag's memo.
            return [type(value), *present, *present.values()]

        if slots or has_dict:
            self.watch.items(read)
        for name in cached:  # Whether it has been computed yet must not count, but it may also have been assigned.
            self._gap(f"reads the cached property `{type(value).__name__}.{name}`", state().get(name))
        return self._each(item for item in sorted(state().items()) if item[0] not in hidden)

    def _numeric(self, value: Any) -> Any:
        """Encode an object of torch or NumPy."""
        name = type(value).__name__
        if name == "dtype" or name.endswith("DType"):
            return [name, str(value)]
        is_array = type(value).__module__ == "numpy" and hasattr(value, "tobytes")
        if is_array and value.dtype.kind in "biufc":
            return [name, str(value.dtype), value.shape, self._buffer(value)]
        return self._gap(f"uses a `{name}`")

    def _buffer(self, value: Any) -> str:
        before = memoryview(value).tobytes()
        self.watch.items(lambda: [memoryview(value).tobytes() == before])
        return digest_of(before)


def _owner(descriptor: object) -> object:
    return getattr(descriptor, "__objclass__", None) if is_native(type(descriptor)) else None


def _slot(descriptor: Any, value: object) -> object:
    try:
        return descriptor.__get__(value)
    except AttributeError:
        return NotImplemented


def _declared(cls: type) -> list[Any]:
    """What `dataclass`, `namedtuple` or `Enum` made the rest of a class from."""
    if issubclass(cls, enum.Enum):
        return [*cls.__members__.items(), str(getattr(cls, "_boundary_", None))]
    if issubclass(cls, tuple):
        return [getattr(cls.__new__, "__defaults__", None)]
    if not (fields := vars(cls).get("__dataclass_fields__")):
        return []
    return [_DATACLASS_OPTIONS(vars(cls)["__dataclass_params__"])] + [
        (*_FIELD_OPTIONS(field), field.metadata, *map(_given, (field.default, field.default_factory, field.kw_only)))
        for field in fields.values()
    ]


def _given(option: object) -> tuple[object, ...]:
    return () if option is dataclasses.MISSING else (option,)


def _is_written(cls: type, name: str, member: Any) -> bool:
    """Whether a class has this member from its author, and not from `dataclass`, `namedtuple`, `Enum` or Triton."""
    is_field = inspect.ismemberdescriptor(member) or inspect.isgetsetdescriptor(member)
    if name in _CLASS_INTERNALS or is_field or type(member).__name__ == "_tuplegetter":
        return False
    function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
    while isinstance(function, FunctionType) and is_from_library(function) and hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    if not isinstance(function, FunctionType):
        if not issubclass(cls, enum.Enum):
            return True
        is_internal = re.fullmatch(r"_[a-z].*[a-z]_", name) or _owner(member)
        return not (is_internal or name in cls.__members__)
    place, module = function.__code__.co_qualname, module_of(function)
    if place.startswith("__create_fn__.") or module.startswith("namedtuple_"):
        return False
    is_maker = module in _CLASS_MAKERS or module.startswith("triton.")
    return not (is_maker and is_from_library(function) and ("<locals>" in place or name.startswith("_")))
