"""Compile-time values: Python objects to the plain data of `model.values`, and back."""

import math
import re
import sys
from typing import Any

import triton.language as tl

from build_farm.model.errors import NotImportableError, did_you_mean
from build_farm.model.values import ELEMENTS, Value, element_of
from build_farm.toolchains.common.constants import decode_with, encode_with, reference
from build_farm.toolchains.common.imports import import_object
from build_farm.toolchains.triton.identity import VERSION, identify

_NARROW = re.compile(r"bool|int(8|16|32)|uint(8|16|32|64)|float(16|32)")
_NEGATIVE_NAN = {"float": "-nan"}


def encode(value: Any, place: str = "") -> Value:
    """`place` is where the value was imported from, for one that cannot say so itself."""
    if isinstance(value, tl.constexpr):
        return encode(value.value, place)
    if type(value) is tl.dtype:
        return {"dtype": element_of(value) or str(value)}
    if _is_numpy_scalar(value):
        # Arithmetic on a narrow scalar rounds and overflows, where Python's does not.
        is_narrow = _NARROW.fullmatch(value.dtype.name) and VERSION.get() > 1
        return {"numpy": value.dtype.name, "value": encode(value.item())} if is_narrow else encode(value.item())
    if type(value) is float and math.isnan(value) and math.copysign(1, value) < 0 and VERSION.get() > 1:
        return _NEGATIVE_NAN
    encoded = encode_with(value, encode, lambda item: _named(item, place if item is value else ""))
    if isinstance(encoded, dict) and encoded.keys() & {"fields", "member"} and VERSION.get() > 1:
        encoded["source"] = identify(value).digest  # An instance may hold more than its constructor's arguments.
    return encoded


def _is_numpy_scalar(value: Any) -> bool:
    is_scalar = type(value).__module__ == "numpy" and getattr(value, "shape", None) == ()
    return is_scalar and type(value.item()) is not type(value)  # A `longdouble` has no equal in Python.


def _named(value: Any, place: str) -> Value:
    under_own_name = getattr(
        sys.modules.get(getattr(value, "__module__", "")), getattr(value, "__qualname__", ""), None
    )
    place = "" if under_own_name is value else place  # A launch does not know which alias the manifest used.
    # As an item, a @jit function counts with all its attributes: we cannot see here which the kernel reads.
    return {"ref": place or reference(value), "source": identify([value] if VERSION.get() > 1 else value).digest}


def decode(value: Value) -> Any:
    """Make the object that `value` describes, also in a manifest's forms. Raises NotImportableError."""
    decoded = decode_with(value, decode, _typed)
    return decoded.value if isinstance(decoded, tl.constexpr) else decoded


def _typed(form: dict[str, Value]) -> Any:
    if form == _NEGATIVE_NAN:
        return -math.nan
    if form.keys() == {"numpy", "value"} and _NARROW.fullmatch(str(form["numpy"])):
        return import_object("numpy:dtype")(form["numpy"]).type(decode(form["value"]))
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
