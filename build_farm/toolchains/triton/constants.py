"""Compile-time values: Python objects to the plain data of `model.values`, and back."""

import dataclasses
import enum
import importlib
import sys
from typing import Any

import triton.language as tl

from build_farm.model.errors import NotImportableError, did_you_mean
from build_farm.model.values import ELEMENTS, Value, element_of, from_float
from build_farm.toolchains.common.imports import module_name, remake
from build_farm.toolchains.triton.identity import identify


def encode(value: Any, place: str = "") -> Value:
    """`place` is where the value was imported from, for one that cannot say so itself."""
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return from_float(value)
    if isinstance(value, tl.constexpr):
        return encode(value.value, place)
    if type(value) is tuple:
        return [encode(item) for item in value]
    if type(value) is list:
        return {"list": [encode(item) for item in value]}
    if type(value) is tl.dtype:
        return {"dtype": element_of(value) or str(value)}
    kind = type(value)
    if kind.__module__ == "torch" and kind.__name__ == "dtype":
        return {"torch": str(value)}
    if kind.__module__ == "numpy" and not value.shape:
        return encode(value.item())
    if isinstance(value, enum.Enum):
        return _named(kind) | {"member": value.name}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return _named(kind) | {"fields": {name: encode(getattr(value, name)) for name in value._fields}}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return _named(kind) | {"fields": {name: encode(getattr(value, name)) for name in names}}
    return _named(value, place)


def _named(value: Any, place: str = "") -> dict[str, Any]:
    own = f"{module_name(getattr(value, '__module__', None) or '')}:{getattr(value, '__qualname__', '')}"
    return {"ref": place or own, "source": identify(value).digest}


def decode(value: Value) -> Any:
    """Also reads the forms that a manifest may write. Raises NotImportableError for what it cannot make."""
    match value:
        case list():
            return tuple(map(decode, value))
        case {"list": list(items), **rest} if not rest:
            return list(map(decode, items))
        case {"float": "inf" | "-inf" | "nan" as text, **rest} if not rest:
            return float(text)
        case {"dtype": name, **rest} if not rest:
            element = element_of(name)
            if element is None:
                raise NotImportableError(f"`{name}` is no dtype", did_you_mean(str(name), ELEMENTS))
            return tl.str_to_ty(element, None)
        case {"torch": str(name), **rest} if not rest:
            return getattr(sys.modules.get("torch") or importlib.import_module("torch"), name.rpartition(".")[2])
        case {"ref": str(place), **rest} if ":" in place and rest.keys() <= {"source", "member", "fields"}:
            found = remake(place, rest, decode)
            return found.value if isinstance(found, tl.constexpr) else found
        case dict():
            raise NotImportableError(
                "a mapping is no value that a kernel can take",
                "write a number, text, a list, `tl.float32`, or `{ref: module:name}` for a function or layout",
            )
    return value


def normalize(value: Value) -> Value:
    """A manifest's value as `encode` gives it for the same object at run time."""
    if not isinstance(value, list | dict):
        return value
    return encode(decode(value), value.get("ref", "") if isinstance(value, dict) else "")
