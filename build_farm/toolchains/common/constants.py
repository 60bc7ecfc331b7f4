"""Converts the compile-time values that all toolchains share to the plain data of `model.values`, and back."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any

from build_farm.model.errors import NotImportableError
from build_farm.model.values import Value, from_float
from build_farm.toolchains.common.imports import import_object, module_name


def encode_with(value: Any, encode: Callable[[Any], Value], other: Callable[[Any], Value]) -> Value:
    """Encode a built-in value. `encode` takes its items, and `other` takes classes and all other objects."""
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return from_float(value)
    if kind in (tuple, list):
        return list(map(encode, value)) if kind is tuple else {"list": list(map(encode, value))}
    if (kind.__module__, kind.__name__) == ("torch", "dtype"):
        return {"torch": str(value)}
    if isinstance(value, enum.Enum):
        return other(kind) | {"member": value.name}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        names = value._fields
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
    else:
        return other(value)
    return other(kind) | {"fields": {name: encode(getattr(value, name)) for name in names}}


def reference(value: Any) -> str:
    """Return the `module:name` that a function or class gives itself."""
    return f"{module_name(getattr(value, '__module__', None) or '')}:{getattr(value, '__qualname__', '')}"


def decode_with(value: Value, decode: Callable[[Value], Any], other: Callable[[Value], Any]) -> Any:
    """Invert `encode_with`. `other` takes any other mapping. Raises NotImportableError."""
    match value:
        case list():
            return tuple(map(decode, value))
        case {"list": list(items), **rest} if not rest:
            return list(map(decode, items))
        case {"float": "inf" | "-inf" | "nan" as text, **rest} if not rest:
            return float(text)
        case {"torch": str(name), **rest} if not rest:
            return import_object(f"torch:{name.rpartition('.')[2]}")
        case {"ref": str(place), **rest} if ":" in place and rest.keys() <= {"source", "member", "fields"}:
            named = import_object(place)
            try:
                if "member" in rest:
                    return named[value["member"]]
                return named(**{k: decode(v) for k, v in value["fields"].items()}) if "fields" in rest else named
            except Exception as error:
                raise NotImportableError(f"cannot construct `{place}`: {error!r}", "check its fields") from None
    return other(value) if isinstance(value, dict) else value
