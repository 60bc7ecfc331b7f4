"""A call of the kernel in argument_types.hip. Each float is given as an integer, or needs rounding."""

import ctypes


class Pair(ctypes.Structure):
    _fields_ = (("tag", ctypes.c_char), ("value", ctypes.c_double))


NUMBERS = {
    "flag": True,
    "i8": -128,
    "u8": 255,
    "i16": -2,
    "u16": 65535,
    "i32": -(2**31),
    "u32": 2**32 - 1,
    "i64": -(2**40),
    "u64": 2**63,
    "h": 3,
    "b": 1.005859375,  # Three quarters of the way from 1 to the next bf16.
    "f": 2,
    "d": 5,
    "mode": 1,
}
RECEIVED = NUMBERS | {"b": 1.0078125}
