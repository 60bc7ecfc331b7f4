"""Converts a caller's values to the bytes of a C++ or assembly kernel's arguments."""

import ctypes
import numbers
import operator
import struct
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from build_farm.model.abi import can_point_to
from build_farm.model.arguments import ALIGNMENT, Type, parse_type
from build_farm.model.matching import integer_range
from build_farm.model.values import element_bytes, element_of
from build_farm.runtime.facts import observe

# It raises one of REFUSALS for a value that the argument cannot take.
Convert = Callable[[Any], bytes]
REFUSALS = (OverflowError, TypeError, ValueError, KeyError, struct.error)
Address = Callable[[Any], int]

_FLOATS = {2: "<e", 4: "<f", 8: "<d"}


def converter(code: str, type_: str, address: Address) -> tuple[Convert, str]:
    """Return the conversion for a slot with this `struct` code and type, and what it takes, for messages."""
    size = struct.calcsize(code)
    if not type_:
        wanted = "a tensor or an address" if code == "P" else f"a number that fits in {size} bytes, or that many bytes"
        return partial(_untyped, code, size, address), wanted
    if type_.startswith("bytes"):
        return partial(_raw, size), f"{size} bytes, or a ctypes.Structure of that size"
    parsed = parse_type(type_)
    if parsed.kind in ("pointer", "opaque"):
        tensor = f"a tensor{parsed.element and f' of {parsed.element}'} or an address"
        return _pointer(parsed, address), tensor + (f", aligned to {ALIGNMENT} bytes" if parsed.aligned else "")
    if parsed.kind == "float":
        pack = _bf16 if parsed.element == "bf16" else struct.Struct(_FLOATS[size]).pack
        return partial(_scalar, size, partial(_real, pack)), f"a number that fits {parsed.element}"
    values = integer_range(parsed.element)[:: ALIGNMENT if parsed.aligned else 1]
    noun = f"a multiple of {ALIGNMENT}" if parsed.aligned else "an integer"
    wanted = "True or False" if parsed.kind == "bool" else f"{noun} that fits {parsed.element}"
    return partial(_scalar, size, partial(_integer, size, values)), wanted


def _is_pointer(value: Any) -> bool:
    is_array = hasattr(value, "data_ptr") or hasattr(value, "__cuda_array_interface__")
    return is_array or value is None or isinstance(value, ctypes.c_void_p)


def _untyped(code: str, size: int, address: Address, value: Any) -> bytes:
    """Pack a value by its Python type, since hand-written metadata declares most arguments as `i32`."""
    if size == 8 and _is_pointer(value):
        return address(value).to_bytes(size, "little")
    if isinstance(value, numbers.Integral) and code != "f":
        return int(value).to_bytes(size, "little", signed=int(value) < 0)
    if isinstance(value, numbers.Real) and code != "P":
        return struct.pack(_FLOATS[size], value)
    return _exactly(size, value)


def _exactly(size: int, value: Any) -> bytes:
    if len(data := bytes(memoryview(value))) != size:
        raise ValueError
    return data


def _raw(size: int, value: Any) -> bytes:
    if isinstance(value, numbers.Number):  # numpy's are buffers too.
        raise TypeError
    return _exactly(size, value)


def _scalar(size: int, pack: Convert, value: Any) -> bytes:
    if type(value) in (int, float, bool):
        return pack(value)
    if isinstance(value, bytes | bytearray | ctypes.Structure):
        return _exactly(size, value)
    if _is_pointer(value):  # Reading a tensor's value would wait for the GPU.
        raise TypeError
    if isinstance(value, ctypes._SimpleCData):
        return pack(value.value)
    return pack(bool(value) if type(value).__name__ in ("bool_", "bool") else value)


def _integer(size: int, values: range, value: Any) -> bytes:
    if (number := operator.index(value)) not in values:
        raise OverflowError
    return number.to_bytes(size, "little", signed=number < 0)


def _real(pack: Convert, value: Any) -> bytes:
    if not isinstance(value, float | numbers.Real):
        raise TypeError
    return pack(value)


def _bf16(number: float) -> bytes:
    """Round a float to the nearest even bf16, as C++ does."""
    bits = int.from_bytes(struct.pack("<f", number), "little")
    return (0x7FC0 if number != number else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to_bytes(2, "little")


def _pointer(type_: Type, address: Address) -> Convert:
    pointee, mask = type_.element, ALIGNMENT - 1 if type_.aligned else 0

    @cache
    def holds(dtype: object) -> bool:
        element = element_of(dtype)
        # A dtype that we do not know, such as a packed one, may be passed as integers.
        return can_point_to(pointee, element) if element else pointee[0] in "iu"

    def convert(value: Any) -> bytes:
        if hasattr(value, "data_ptr"):
            is_valid = not pointee or not hasattr(value, "dtype") or holds(value.dtype)
        elif hasattr(value, "__cuda_array_interface__"):
            array = observe(value)
            is_valid = not pointee or (holds(array.element) if array.element else array.width == element_bytes(pointee))
        elif isinstance(value, bytes):
            return _exactly(8, value)
        else:
            is_valid = _is_pointer(value) or (isinstance(value, int | numbers.Integral) and type(value) is not bool)
        if not is_valid or (start := address(value)) & mask:
            raise TypeError
        return start.to_bytes(8, "little")

    return convert
