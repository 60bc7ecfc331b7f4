"""The differences between the supported versions of Triton."""

import inspect
from collections.abc import Sequence
from typing import Any

import triton

from build_farm._patch import UnsupportedVersionError, is_supported, private, release_of
from build_farm.model.abi import Descriptor
from build_farm.model.errors import NotImportableError
from build_farm.model.targets import backend_of

VERSION = release_of(triton.__version__)
SUPPORTED = is_supported(triton)
# Whether the autotuner times, and so resets buffers, where pruning has left one config.
TIMES_A_LONE_CONFIG = VERSION < (3, 8)

# PTX numbers three element types differently from cuTensorMapEncodeTiled.
_HOST_ELEMENT_TYPES = {8: 10, 9: 8, 10: 9}


def supports(target: str) -> bool:
    """A vendor's Triton may have only that vendor's back end."""
    backend = "amd" if backend_of(target) == "hip" else "nvidia"
    if backend not in private(triton, "backends.backends"):
        return False
    return not target.endswith("-strict") or "-strict" in inspect.getsource(private(triton, "backends.amd.compiler"))


def check_support(target: str) -> None:
    """Raise NotImportableError if this Triton cannot build for the target."""
    if not SUPPORTED:
        raise UnsupportedVersionError("triton")
    if not supports(target):
        cause = f"Triton {triton.__version__} does not support {target}"
        raise NotImportableError(cause, "install a Triton that does, or remove the target", "unsupported")


def descriptor(meta: dict[str, Any] | None, backend: str, waves: int) -> Descriptor:
    """Return how this Triton passes a host tensor descriptor that the compiler has described with `meta`."""
    if not meta:
        return Descriptor("parts", flags=("padding",) if VERSION < (3, 7) else ("padding", "round_f32_to_tf32"))
    block = tuple(meta["block_size"])
    if backend == "hip":
        padding = (meta.get("interval_padding_pairs") or [(0, 0)])[0]
        template = tdm_template(block, meta["elem_bits"], waves, padding, enabled=VERSION >= (3, 8))
        return Descriptor("tdm", template=template.hex())
    return Descriptor(
        "tma",
        block=block,
        element_type=_HOST_ELEMENT_TYPES.get(meta["elem_type"], meta["elem_type"]),
        element_bytes=meta["elem_size"],
        swizzle=meta["swizzle"],
        packed=bool(meta["fp4_padded"]),
    )


def workspace(metadata: dict[str, Any]) -> tuple[int, int]:
    """Return the bytes of global scratch memory per work-group, and their alignment. 3.6 has none on AMD."""
    size = metadata.get("global_scratch_size") or 0
    return size, (metadata.get("global_scratch_align") or 1) if size else 1


# The bit offset of the tile's extent in each dimension, innermost first.
_TILE_BITS = (240, 256, 272, 496, 592)
_TYPE_BIT, _ELEMENT_BIT, _PADDED_BIT, _INTERVAL_BIT, _AMOUNT_BIT = 127, 144, 148, 150, 153


def tdm_template(
    block: Sequence[int], element_bits: int, waves: int, padding: Sequence[int], *, enabled: bool
) -> bytes:
    # Each wave moves its own tile of the block: outer dimensions are split first.
    tile = []
    for extent in block:
        share = min(waves, 1 << extent.bit_length() - 1)
        waves //= share
        tile.append(-(-extent // share))

    word = int(enabled) | 1 << _TYPE_BIT | ((element_bits // 8).bit_length() - 1) << _ELEMENT_BIT
    for extent, bit in zip(reversed(tile), _TILE_BITS, strict=False):
        word |= extent << bit
    interval, amount = (elements * element_bits // 32 for elements in padding)
    if interval and amount:
        word |= 1 << _PADDED_BIT | (interval.bit_length() - 2) << _INTERVAL_BIT | (amount - 1) << _AMOUNT_BIT
    return word.to_bytes(48 if len(block) <= 2 else 80, "little")
