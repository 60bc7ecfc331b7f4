"""Converts FlyDSL's compile-time values to the plain data of `model.values`, and back."""

from typing import Any

from build_farm.model.errors import NotImportableError
from build_farm.model.values import Value
from build_farm.toolchains.common.constants import decode_with, encode_with, reference


def encode(value: Any) -> Value:
    """Describe a value for a reader. It need not be exact, since the IR identifies a variant."""
    return encode_with(value, encode, _encode_other)


def _encode_other(value: Any) -> Value:
    if isinstance(value, tuple | list):
        return encode(tuple(value) if isinstance(value, tuple) else list(value))
    if isinstance(value, dict) and all(type(key) is str for key in value):
        return {"dict": {key: encode(item) for key, item in value.items()}}
    return {"ref": reference(value if hasattr(value, "__qualname__") else type(value))}


def decode(value: Value) -> Any:
    """Make the object that `value` describes. Raises NotImportableError."""
    return decode_with(value, decode, _decode_mapping)


def _decode_mapping(form: dict[str, Value]) -> Any:
    if "ref" in form:
        raise NotImportableError(f"invalid reference `{form['ref']}`", "write `{ref: module:name}`", "invalid-value")
    items = form["dict"] if isinstance(form.get("dict"), dict) else form
    return {key: decode(item) for key, item in items.items()}
