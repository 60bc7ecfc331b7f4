"""Compile-time values: Python objects to the plain data of `model.values`, and back."""

from typing import Any

import triton.language as tl

from build_farm.model.errors import NotImportableError, did_you_mean
from build_farm.model.values import ELEMENTS, Value, element_of
from build_farm.toolchains.common.constants import decode_with, encode_with, reference
from build_farm.toolchains.triton.identity import identify


def encode(value: Any, place: str = "") -> Value:
    """`place` is where the value was imported from, for one that cannot say so itself."""
    if isinstance(value, tl.constexpr):
        return encode(value.value, place)
    if type(value) is tl.dtype:
        return {"dtype": element_of(value) or str(value)}
    if type(value).__module__ == "numpy" and not value.shape:
        return encode(value.item())
    return encode_with(value, encode, lambda item: _named(item, place if item is value else ""))


def _named(value: Any, place: str) -> Value:
    return {"ref": place or reference(value), "source": identify(value).digest}


def decode(value: Value) -> Any:
    """Make the object that `value` describes, also in a manifest's forms. Raises NotImportableError."""
    decoded = decode_with(value, decode, _dtype)
    return decoded.value if isinstance(decoded, tl.constexpr) else decoded


def _dtype(form: dict[str, Value]) -> Any:
    if form.keys() != {"dtype"}:
        remedy = "write a number, text, a list, `tl.float32`, or `{ref: module:name}` for a function or layout"
        raise NotImportableError("a kernel cannot take a mapping", remedy)
    if (element := element_of(form["dtype"])) is None:
        raise NotImportableError(f"unknown dtype `{form['dtype']}`", did_you_mean(str(form["dtype"]), ELEMENTS))
    return tl.str_to_ty(element, None)


def normalize(value: Value) -> Value:
    """A manifest's value as `encode` gives it for the same object at run time."""
    if not isinstance(value, list | dict):
        return value
    return encode(decode(value), value.get("ref", "") if isinstance(value, dict) else "")
