"""What can be known of a caller's arguments, and which variants that admits."""

import ctypes
import numbers
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from build_farm.model.arguments import ALIGNMENT, SMALL_BYTES, Argument, Constant, Group, Type, parse_type
from build_farm.model.errors import ArgumentError
from build_farm.model.values import element_bytes, element_of, from_float, value_key
from build_farm.runtime.drivers.base import Driver

_ARRAY_KINDS = {"f": "fp", "i": "i", "u": "u"}


class Fact(Struct, frozen=True):
    kind: Literal["pointer", "integer", "float", "bool", "descriptor", "tuple", "other"]
    # A scalar's value, a tuple's facts, or a descriptor's block shape.
    value: Any = None
    # Empty where only the width is known, or not even that.
    element: str = ""
    width: int = 0
    aligned: bool = False
    small: bool = False

    def __str__(self) -> str:
        if self.kind == "pointer":
            element = self.element or (f"({self.width}-byte)" if self.width else "?")
            return f"*{element}{':16' * self.aligned}{':small' if self.small else ':large'}"
        if self.kind == "descriptor":
            return f"tensordesc<{self.element}{list(self.value)}>"
        return f"({', '.join(map(str, self.value))})" if self.kind == "tuple" else repr(self.value)


def fact_of(value: Any) -> Fact:
    if hasattr(value, "data_ptr"):
        element = element_of(value.dtype) or str(value.dtype) if hasattr(value, "dtype") else ""
        return Fact("pointer", None, element, 0, value.data_ptr() % ALIGNMENT == 0, extent_of(value) <= SMALL_BYTES)
    if isinstance(value, bool) or type(value).__name__ in ("bool_", "bool"):
        return Fact("bool", bool(value))
    if isinstance(value, int | numbers.Integral):
        return Fact("integer", int(value), aligned=int(value) % ALIGNMENT == 0)
    if isinstance(value, numbers.Real):
        return Fact("float", float(value))
    if isinstance(value, tuple):
        return Fact("tuple", tuple(map(fact_of, value)))
    if isinstance(value, ctypes.c_void_p):
        return Fact("pointer", aligned=(value.value or 0) % ALIGNMENT == 0)
    if hasattr(value, "__cuda_array_interface__"):
        return _array_fact(value)
    if hasattr(value, "block_shape") and hasattr(value, "base"):
        return Fact("descriptor", tuple(value.block_shape), fact_of(value.base).element)
    if value is None:
        return Fact("other")
    raise ArgumentError(
        f"a {type(value).__name__} cannot be passed to a kernel. Pass a tensor on the GPU, an object with "
        "__cuda_array_interface__, an address, a number, None, or a tuple of those."
    )


def extent_of(tensor: Any) -> float:
    """A view may reach all of its storage, so that is what counts, as it does for Triton."""
    if hasattr(tensor, "ptr_range"):
        return int(tensor.ptr_range())
    return int(tensor.untyped_storage().nbytes()) if hasattr(tensor, "untyped_storage") else float("inf")


def _array_fact(array: Any) -> Fact:
    interface = array.__cuda_array_interface__
    kind, width = interface["typestr"][1], int(interface["typestr"][2:])
    if kind == "V":  # The interface has no code for bf16 or fp8.
        element = element_of(getattr(array, "dtype", None)) or ""
    else:
        element = "u1" if kind == "b" else f"{_ARRAY_KINDS.get(kind, kind)}{8 * width}"
    extent = width
    if strides := interface.get("strides"):
        extent += sum(
            (n - 1) * step if step >= 0 else 2**62 for n, step in zip(interface["shape"], strides, strict=True)
        )
    else:
        for n in interface["shape"]:
            extent *= n
    return Fact("pointer", None, element, width, interface["data"][0] % ALIGNMENT == 0, extent <= SMALL_BYTES)


def address_of(value: Any, driver: Driver) -> int:
    if not hasattr(value, "data_ptr"):
        if isinstance(value, ctypes.c_void_p):
            return value.value or 0
        interface = getattr(value, "__cuda_array_interface__", None)
        return int(interface["data"][0] if interface else value or 0)
    address = int(value.data_ptr())
    if not address or getattr(value, "is_cuda", True):
        return address
    # Pinned host memory is fine, and only the driver can tell.
    if reachable := driver.device_address(address):
        return reachable
    raise ArgumentError(f"a tensor on {getattr(value, 'device', 'the host')} cannot be reached from the GPU")


def integer_range(element: str) -> range:
    bits = int(element[1:])
    return range(-(1 << bits - 1), 1 << bits - 1) if element[0] == "i" else range(1 << bits)


def fit(argument: Argument, fact: Fact) -> int | None:
    """How specialized `argument` is, if `fact` meets all that it assumes."""
    if isinstance(argument, Group):
        return fit_all(argument.items, fact.value) if fact.kind == "tuple" else None
    if isinstance(argument, Constant):
        value = from_float(fact.value) if fact.kind == "float" else fact.value
        is_scalar = fact.kind in ("integer", "float", "bool", "other")
        return 200 if is_scalar and value_key(value) == value_key(argument.value) else None
    type_ = parse_type(argument)
    if (type_.aligned and not fact.aligned) or (type_.size == "small" and not fact.small):
        return None
    closeness = _closeness(type_, fact)
    return None if closeness is None else closeness + 20 * type_.aligned + 20 * (type_.size == "small")


def fit_all(arguments: Sequence[Argument], facts: Sequence[Fact]) -> int | None:
    if len(arguments) != len(facts):
        return None
    scores = list(map(fit, arguments, facts))
    return None if None in scores else sum(filter(None, scores))


def _closeness(type_: Type, fact: Fact) -> int | None:
    """Highest for the type that Triton's JIT would give the value."""
    match type_.kind, fact.kind:
        case "pointer", "pointer":
            known = fact.element in ("", type_.element) and fact.width in (0, element_bytes(type_.element))
            return 100 if known else None
        case "pointer", "integer":
            return 100 if fact.value in integer_range("u64") else None
        case "integer", "integer":
            return 100 + (type_.element == "i32") if fact.value in integer_range(type_.element) else None
        case "float", "float":
            return 100 + (type_.element == "fp32")
        case "float", "integer":
            return 1
        case "bool", "bool":
            return 100
        case "descriptor", "descriptor":
            return 100 if (type_.element, type_.block) == (fact.element, fact.value) else None
    return None
