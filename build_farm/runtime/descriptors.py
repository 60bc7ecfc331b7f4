"""A host tensor descriptor, expanded to the slots that `model.abi` lists for it."""

from collections.abc import Sequence
from typing import Any

from build_farm.model.abi import Descriptor
from build_farm.model.errors import ArgumentError
from build_farm.runtime.drivers.base import Driver
from build_farm.runtime.drivers.cuda import Cuda

_TF32 = 11
# Where a TDM descriptor keeps the address, each extent, and each stride but the last; innermost first.
_ADDRESS_BIT, _ADDRESS_BITS = 64, 57
_EXTENT_BITS = (176, 208, 384, 416, 560)
_STRIDE_BITS = (288, 336, 448, 512)


def expand(descriptor: Descriptor, argument: Any, address: int, driver: Driver) -> list[Any]:
    shape, strides = list(argument.shape), list(argument.strides)
    nan = getattr(argument, "padding", "zero") == "nan"
    rounds = bool(getattr(argument, "round_f32_to_tf32", False))
    head: list[Any]
    if descriptor.kind == "parts":
        head = [address, *shape, *strides, *(nan if flag == "padding" else rounds for flag in descriptor.flags)]
    elif descriptor.kind == "tdm":
        head = [_tdm(bytes.fromhex(descriptor.template), address, shape, strides)]
    else:
        assert isinstance(driver, Cuda)
        extents = [*shape[:-1], shape[-1] * 2] if descriptor.packed else shape
        element_type = _TF32 if rounds else descriptor.element_type
        head = [driver.tensor_map(descriptor, element_type, address, extents, strides, fill_with_nan=nan)]
    return [*head, *shape, *strides]


def _tdm(template: bytes, address: int, shape: Sequence[int], strides: Sequence[int]) -> bytes:
    if not all(0 <= extent < 2**32 for extent in shape) or not all(0 <= stride < 2**48 for stride in strides):
        raise ArgumentError(f"a TDM descriptor cannot hold the shape {shape} with the strides {strides}")
    word: int = int.from_bytes(template, "little") | address % 2**_ADDRESS_BITS << _ADDRESS_BIT
    for extent, bit in zip(reversed(shape), _EXTENT_BITS, strict=False):
        word |= extent << bit
    for stride, bit in zip(reversed(strides[:-1]), _STRIDE_BITS, strict=False):
        word |= stride << bit
    return word.to_bytes(len(template), "little")
