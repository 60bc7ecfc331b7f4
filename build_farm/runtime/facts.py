"""Inspecting the values that a caller passes to the loader: their types, addresses and sizes."""

import ctypes
import math
import numbers
from typing import Any

from build_farm.model.arguments import ALIGNMENT, SMALL_BYTES
from build_farm.model.errors import ArgumentError
from build_farm.model.matching import Observed
from build_farm.model.values import element_of
from build_farm.runtime.drivers.base import Driver

_ARRAY_KINDS = {"f": "fp", "i": "i", "u": "u"}


def observe(value: Any) -> Observed:
    if hasattr(value, "data_ptr"):
        element = element_of(value.dtype) or str(value.dtype) if hasattr(value, "dtype") else ""
        return Observed("pointer", None, element, 0, value.data_ptr() % ALIGNMENT == 0, extent_of(value) <= SMALL_BYTES)
    if isinstance(value, bool) or type(value).__name__ in ("bool_", "bool"):
        return Observed("bool", bool(value))
    if isinstance(value, int | numbers.Integral):
        return Observed("integer", int(value), aligned=int(value) % ALIGNMENT == 0)
    if isinstance(value, numbers.Real):
        return Observed("float", float(value))
    if isinstance(value, tuple):
        return Observed("tuple", tuple(map(observe, value)))
    if isinstance(value, ctypes.c_void_p):
        return Observed("pointer", aligned=(value.value or 0) % ALIGNMENT == 0)
    if hasattr(value, "__cuda_array_interface__"):
        return _observe_array(value)
    if hasattr(value, "block_shape") and hasattr(value, "base"):
        return Observed("descriptor", tuple(value.block_shape), observe(value.base).element)
    if value is None:
        return Observed("none")
    raise ArgumentError(
        f"a {type(value).__name__} cannot be passed to a kernel. Pass a tensor on the GPU, an object with "
        "__cuda_array_interface__, an address, a number, None, or a tuple of those."
    )


def extent_of(tensor: Any) -> float:
    """Return the size in bytes of a tensor's whole storage, since a view may reach all of it."""
    if hasattr(tensor, "ptr_range"):
        return int(tensor.ptr_range())
    return int(tensor.untyped_storage().nbytes()) if hasattr(tensor, "untyped_storage") else float("inf")


def _observe_array(array: Any) -> Observed:
    interface = array.__cuda_array_interface__
    kind, width = interface["typestr"][1], int(interface["typestr"][2:])
    if kind == "V":  # The interface has no code for bf16 or fp8.
        element = element_of(getattr(array, "dtype", None)) or ""
    else:
        element = "u1" if kind == "b" else f"{_ARRAY_KINDS.get(kind, kind)}{8 * width}"
    extent = width * math.prod(shape := interface["shape"])
    if strides := interface.get("strides"):
        extent = width + sum((n - 1) * step if step >= 0 else 2**62 for n, step in zip(shape, strides, strict=True))
    return Observed("pointer", None, element, width, interface["data"][0] % ALIGNMENT == 0, extent <= SMALL_BYTES)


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
