"""Compile-time values: Python objects to the plain data of `model.values`, and back."""

import dataclasses
import enum
from typing import Any

import torch

from build_farm.model.errors import NotImportableError
from build_farm.model.values import Value, from_float
from build_farm.toolchains.common.imports import import_object, module_name, remake


def encode(value: Any) -> Value:
    """It need only tell a reader which value it is. The IR is what identifies a variant."""
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return from_float(value)
    if isinstance(value, torch.dtype):
        return {"torch": str(value)}
    if isinstance(value, enum.Enum):
        return _named(type(value)) | {"member": value.name}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return _named(type(value)) | {"fields": dict(zip(value._fields, map(encode, value), strict=True))}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value) if field.init}
        return _named(type(value)) | {"fields": fields}
    if isinstance(value, tuple | list):
        return list(map(encode, value)) if isinstance(value, tuple) else {"list": list(map(encode, value))}
    if isinstance(value, dict) and all(type(key) is str for key in value):
        return {"dict": {key: encode(item) for key, item in value.items()}}
    return _named(value if hasattr(value, "__qualname__") else type(value))


def _named(value: Any) -> dict[str, Any]:
    return {"ref": f"{module_name(getattr(value, '__module__', None) or '')}:{value.__qualname__}"}


def decode(value: Value) -> Any:
    """Raises NotImportableError for what it cannot make."""
    match value:
        case list():
            return tuple(map(decode, value))
        case {"list": list(items)}:
            return list(map(decode, items))
        case {"float": "inf" | "-inf" | "nan" as text}:
            return float(text)
        case {"torch": str(name)}:
            return import_object(f"torch:{name.rpartition('.')[2]}")
        case {"ref": str(place)} if ":" in place:
            return remake(place, value, decode)
        case {"ref": place}:
            raise NotImportableError(f"`{place}` names no object", "write `{ref: module:name}`")
        case {"dict": dict(items)} | dict(items):
            return {key: decode(item) for key, item in items.items()}
    return value
